"""Pickles of format 1 look for the gradients' tuple here."""

from ruda.dnn._grid_sampling.api import GridSampleGradients

__all__ = ["GridSampleGradients"]
