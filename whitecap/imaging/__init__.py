"""Image operations that know nothing of classes or networks."""
