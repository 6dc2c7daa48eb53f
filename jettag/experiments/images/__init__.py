"""Invariant integration on images."""
