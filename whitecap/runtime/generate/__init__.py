"""The method `generate`: a new photo for an existing mask."""
