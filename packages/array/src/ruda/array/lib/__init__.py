"""What NumPy keeps in `numpy.lib`."""

from ruda.array.lib import stride_tricks

__all__ = ["stride_tricks"]
