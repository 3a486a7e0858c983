"""Sorts, and selection by rank."""
