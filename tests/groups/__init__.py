"""Shape groups."""
