"""Finds published and local checkpoints, and loads them into torch."""

import os

# On import, transformers warns that torchvision is absent. Nothing here needs it.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
