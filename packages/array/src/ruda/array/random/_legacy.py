"""NumPy's older interface: `RandomState`, and the module's functions, which draw from one of those for each device."""

import functools
from collections.abc import Callable
from typing import Any

from ruda.array._array import Array
from ruda.array._operands import ArrayLike
from ruda.array.random._generator import Generator
from ruda.array.random._streams import Size, first_key
from ruda.core.dtypes import int64
from ruda.kernels import Runtime, get_runtime
from ruda.kernels.plan import untraced


class RandomState(Generator):
    """A `Generator` that also has the methods of NumPy's `RandomState`, though not its numbers."""

    def seed(self, seed: Any = None) -> None:
        """Start again from `seed`, or from fresh entropy."""
        self._key[...] = first_key(seed)

    def rand(self, *size: int) -> Array:
        """Uniform in [0, 1)."""
        return self.random(size)

    def random_sample(self, size: Size = None) -> Array:
        """Uniform in [0, 1)."""
        return self.random(size)

    def randn(self, *size: int) -> Array:
        """Normal, with mean 0 and standard deviation 1."""
        return self.standard_normal(size)

    def randint(self, low: ArrayLike, high: ArrayLike = None, size: Size = None, dtype: Any = int64) -> Array:
        """Equally likely integers from `low` to below `high`, or from 0 to below `low`."""
        return self.integers(low, high, size, dtype)


@functools.cache
def _shared_state(runtime: Runtime) -> RandomState:
    with untraced():
        return RandomState(device=runtime)


def _shared(name: str) -> Callable[..., Any]:
    method = getattr(RandomState, name)

    def function(*args: Any, **kwargs: Any) -> Any:
        return method(_shared_state(get_runtime()), *args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = method.__doc__
    return function


beta = _shared("beta")
binomial = _shared("binomial")
chisquare = _shared("chisquare")
choice = _shared("choice")
dirichlet = _shared("dirichlet")
exponential = _shared("exponential")
gamma = _shared("gamma")
geometric = _shared("geometric")
gumbel = _shared("gumbel")
laplace = _shared("laplace")
logistic = _shared("logistic")
lognormal = _shared("lognormal")
multinomial = _shared("multinomial")
multivariate_normal = _shared("multivariate_normal")
normal = _shared("normal")
pareto = _shared("pareto")
permutation = _shared("permutation")
poisson = _shared("poisson")
rand = _shared("rand")
randint = _shared("randint")
randn = _shared("randn")
random = _shared("random")
random_sample = _shared("random_sample")
rayleigh = _shared("rayleigh")
seed = _shared("seed")
shuffle = _shared("shuffle")
standard_cauchy = _shared("standard_cauchy")
standard_exponential = _shared("standard_exponential")
standard_gamma = _shared("standard_gamma")
standard_normal = _shared("standard_normal")
standard_t = _shared("standard_t")
triangular = _shared("triangular")
uniform = _shared("uniform")
weibull = _shared("weibull")
