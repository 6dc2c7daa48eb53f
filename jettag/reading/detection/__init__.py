"""Detect the layout, padding, labels and collections of one file from its first rows."""
