"""Trains the starter models: `python -m training`."""
