"""Operators that rescale each row by its own statistics."""
