"""Measures datasets: `check` scores their labels, and `evaluate` their worth for training."""
