"""Pooling, written once for any number of spatial axes."""
