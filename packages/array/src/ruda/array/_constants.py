"""NumPy's constants."""

import math

import numpy as np

e = math.e
euler_gamma = np.euler_gamma
inf = math.inf
nan = math.nan
newaxis = None
pi = math.pi
False_, True_ = np.False_, np.True_
