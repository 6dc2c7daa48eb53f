"""Functions on sl(3), sp(4) and gl(3)."""
