"""From checkpoints to a bundle, and fine-tuning. The only code that imports torch."""

import os

# On import, transformers warns that torchvision is absent. Nothing here needs it.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
