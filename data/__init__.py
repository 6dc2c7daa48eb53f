"""Bundled sample jets."""
