"""The errors that ruda raises on purpose, or their base classes."""

from typing import Any


class RudaError(Exception):
    """The base of all of ruda's errors."""


class ShapeError(RudaError, ValueError):
    """An operand has a shape, rank or layout that the operator cannot take."""


class OptionError(RudaError, ValueError):
    """An option has a value that the operator cannot take."""


class DTypeError(RudaError, TypeError):
    """An operand has a type that the operator or the device cannot take."""


class NumberOverflowError(DTypeError, OverflowError):
    """A number from the host is beyond the range of the type that it must take. In NumPy that is an OverflowError."""

    number: Any
    dtype: Any


class DeviceError(RudaError):
    """There is no usable device, or the operands are on different devices or queues."""


class OutOfMemoryError(RudaError, MemoryError):
    """The device cannot hold an allocation."""


class KernelError(RudaError):
    """A kernel cannot be compiled."""


class UnsupportedError(RudaError):
    """A forced strategy cannot take this problem or device."""


class ConvSetupError(UnsupportedError):
    """A forced convolution strategy cannot take this problem or device."""


class AxisError(ShapeError, IndexError):
    """An axis is out of range. As in NumPy, this is both a ValueError and an IndexError."""


class IndexingError(RudaError, IndexError):
    """An index, on the host or on the device, is out of range or of the wrong kind."""
