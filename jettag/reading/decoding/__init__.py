"""Decode blocks of table rows into jets."""
