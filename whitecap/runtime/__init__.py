"""The two methods, in numpy."""
