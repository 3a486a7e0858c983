"""What has no work for a device, and so is NumPy's own."""

import numpy as np

base_repr, binary_repr = np.base_repr, np.binary_repr
format_float_positional, format_float_scientific = np.format_float_positional, np.format_float_scientific
index_exp, iterable, ndindex, s_ = np.index_exp, np.iterable, np.ndindex, np.s_
exceptions, testing = np.exceptions, np.testing
