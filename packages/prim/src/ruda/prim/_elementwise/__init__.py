"""Operators that work on one position at a time."""
