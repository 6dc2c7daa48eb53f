"""Validation of fast backends against the reference implementation."""
