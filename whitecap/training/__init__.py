"""Training, ashore, with torch."""

from whitecap import checkpoints  # noqa: F401  it quietens transformers, so it comes before that import
