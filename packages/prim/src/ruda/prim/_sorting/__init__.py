"""Sorts, and selection by rank."""

from ruda.prim._sorting.api import TopK as TopK  # Older pickles look for it here.
