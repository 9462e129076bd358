"""The method `repaint`: a new surface on the ground of an existing photo."""
