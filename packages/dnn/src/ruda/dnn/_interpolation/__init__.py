"""Resizing: every mode is a banded matrix along each axis, and its gradient is the transpose."""
