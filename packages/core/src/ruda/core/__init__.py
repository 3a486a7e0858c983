"""Dtypes, strided metadata, convolution options, size rules and errors. Nothing here needs a device."""

from ruda.core._errors import (
    ConvSetupError,
    DeviceError,
    DTypeError,
    IndexingError,
    KernelError,
    NumberOverflowError,
    OptionError,
    OutOfMemoryError,
    RudaError,
    ShapeError,
    UnsupportedError,
)
from ruda.core._options import ConvOptions, ConvTransposeOptions
from ruda.core._sizes import calculate_padding_out, conv_output_size, conv_transpose_output_size, pool_output_size
from ruda.core._version import __version__ as __version__
from ruda.core.dtypes import (
    bfloat16,
    bool_,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    result_type,
    uint8,
    uint16,
    uint32,
    uint64,
)
from ruda.core.metadata import Metadata
from ruda.core.pickling import forward_modules as _forward_modules

__all__ = [
    "ConvOptions",
    "ConvSetupError",
    "ConvTransposeOptions",
    "DTypeError",
    "DeviceError",
    "IndexingError",
    "KernelError",
    "Metadata",
    "NumberOverflowError",
    "OptionError",
    "OutOfMemoryError",
    "RudaError",
    "ShapeError",
    "UnsupportedError",
    "bfloat16",
    "bool_",
    "calculate_padding_out",
    "complex64",
    "complex128",
    "conv_output_size",
    "conv_transpose_output_size",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "pool_output_size",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

_forward_modules(__name__, {"_metadata": "metadata"})
