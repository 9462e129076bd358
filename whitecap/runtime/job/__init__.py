"""A run: what is left to make, the executor, the deadline and the writer."""
