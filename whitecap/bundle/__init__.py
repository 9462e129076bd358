"""The folder that `export` writes and `run` reads, and what makes it ready for a device."""
