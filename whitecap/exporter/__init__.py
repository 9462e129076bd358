"""From checkpoints to a bundle's graphs, with one module for each family of model."""

from whitecap import checkpoints  # noqa: F401  it quietens transformers, so it comes before that import
