"""The distributions of numbers."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import FRACTION, NOT_NEGATIVE, POSITIVE, Domain
from ruda.array._operands import ArrayLike, chosen_type, downloaded, stored, taken, wrapped
from ruda.array.random._streams import Size, Streams
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_shape
from ruda.core.dtypes import DType, float32, float64, int64
from ruda.kernels import Tensor
from ruda.kernels.dsl import exp, floor, log, log1p, minimum, sqrt, where
from ruda.kernels.skeletons.random import centred_uniform, standard_normal, unit_uniform
from ruda.prim.sampling import BINOMIAL, LOG_GAMMA, POISSON, Sampler, standard_exponential

_FINITE = Domain(lambda x: abs(x) < math.inf, "be finite")
_COUNT = Domain(lambda x: (x >= 0) & (x < 2.0**62), "be from 0 to 2**62")
# As many as the float type counts exactly.
_TRIALS = {
    float32: Domain(lambda n: (n >= 0) & (n <= 2.0**24) & (n % 1 == 0), "be a whole number from 0 to 2**24"),
    float64: Domain(lambda n: (n >= 0) & (n <= 2.0**53) & (n % 1 == 0), "be a whole number from 0 to 2**53"),
}
_CHANCE = Domain(lambda x: (x > 0) & (x <= 1), "be above 0, and at most 1")
_TRIANGLE = Domain(lambda a, b, c: (a <= b) & (b <= c) & (a < c), "be in that order, with the ends apart")
_AT_MOST_ONE = Domain(lambda x: x <= 1 + 1e-6, "not add up to more than 1")


def _sign(u: Any) -> Any:
    return where(u > 0, 1, -1)


def _centred(name: str, formula: Callable[..., Any]) -> Sampler:
    return Sampler(name, centred_uniform, formula)


def _triangular(u: Any, left: Any, mode: Any, right: Any) -> Any:
    width = right - left
    rising, falling = left + sqrt(u * width * (mode - left)), right - sqrt((1 - u) * width * (right - mode))
    return where(u * width <= mode - left, rising, falling)


_TRIANGULAR = Sampler("triangular", unit_uniform, _triangular)
_UNIFORM = Sampler("uniform", unit_uniform, lambda u, low, high: low + (high - low) * u)
_NORMAL = Sampler("normal", standard_normal, lambda z, loc, scale: loc + scale * z)
_LOGNORMAL = Sampler("lognormal", standard_normal, lambda z, mean, sigma: exp(mean + sigma * z))
_STUDENT = Sampler("standard_t", standard_normal, lambda z, df, log_gamma: z * sqrt(df / 2) * exp(-log_gamma / 2))
_EXPONENTIAL = _centred("exponential", lambda u, scale: scale * standard_exponential(u))
_RAYLEIGH = _centred("rayleigh", lambda u, scale: scale * sqrt(2 * standard_exponential(u)))
_WEIBULL = _centred("weibull", lambda u, a: where(a > 0, exp(log(standard_exponential(u)) / a), 0))
_PARETO = _centred("pareto", lambda u, a: prim.expm1(standard_exponential(u) / a))
_GUMBEL = _centred("gumbel", lambda u, loc, scale: loc - scale * log(standard_exponential(u)))
_LAPLACE = _centred("laplace", lambda u, loc, scale: loc + scale * _sign(u) * log(2 * abs(u)))
_LOGISTIC = _centred("logistic", lambda u, loc, scale: loc + scale * _sign(u) * (log(abs(u)) - log1p(-abs(u))))
_CAUCHY = _centred("standard_cauchy", lambda u: 1 / prim.tan(math.pi * u))
_GEOMETRIC = _centred("geometric", lambda u, p: minimum(floor(standard_exponential(u) / -log1p(-p)) + 1, 2.0**62))


class Distributions(Streams):
    """Parameters broadcast with each other, and to `size` if that is given."""

    def _form(self, name: str, size: Size, dtype: Any, out: Tensor | None) -> tuple[tuple[int, ...], DType]:
        wanted = chosen_type(dtype, self.device, name, float64 if out is None else out.dtype)
        if wanted not in (float32, float64):
            raise DTypeError(f"{name}: dtype must be float32 or float64, got {wanted}")
        return as_shape(size if size is not None else () if out is None else out.shape, name), wanted

    def random(self, size: Size = None, dtype: Any = None, out: Array | None = None) -> Array:
        """Uniform in [0, 1)."""
        return stored(
            "random", prim.random_uniform(*self._form("random", size, dtype, out), seed=self._next_seed()), out
        )

    def standard_normal(self, size: Size = None, dtype: Any = None, out: Array | None = None) -> Array:
        """Normal, with mean 0 and standard deviation 1."""
        shape, dtype = self._form("standard_normal", size, dtype, out)
        return stored("standard_normal", prim.random_normal(shape, dtype, seed=self._next_seed()), out)

    def standard_exponential(
        self, size: Size = None, dtype: Any = None, method: str = "zig", out: Array | None = None
    ) -> Array:
        """Exponential, with mean 1. Either `method` inverts the distribution function."""
        if method not in ("zig", "inv"):
            raise OptionError(f"standard_exponential: method must be 'zig' or 'inv', got {method!r}")
        shape, dtype = self._form("standard_exponential", size, dtype, out)
        return stored("standard_exponential", self._draw(_EXPONENTIAL, shape, 1.0, dtype=dtype), out)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None) -> Array:
        """Uniform from `low` to `high`."""
        return self._draw(_UNIFORM, *self._parameters("uniform", size, ("low", low, _FINITE), ("high", high, _FINITE)))

    def _located(self, sampler: Sampler, loc: ArrayLike, scale: ArrayLike, size: Size) -> Array:
        parameters = ("loc", loc, None), ("scale", scale, NOT_NEGATIVE)
        return self._draw(sampler, *self._parameters(sampler.name, size, *parameters))

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Normal, with mean `loc` and standard deviation `scale`."""
        return self._located(_NORMAL, loc, scale, size)

    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Exponential on both sides of `loc`."""
        return self._located(_LAPLACE, loc, scale, size)

    def logistic(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Those whose distribution function is the sigmoid of `(x - loc) / scale`."""
        return self._located(_LOGISTIC, loc, scale, size)

    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Gumbel's distribution of maxima, with mode `loc`."""
        return self._located(_GUMBEL, loc, scale, size)

    def lognormal(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Size = None) -> Array:
        """The exponential of `normal(mean, sigma)`."""
        parameters = ("mean", mean, None), ("sigma", sigma, NOT_NEGATIVE)
        return self._draw(_LOGNORMAL, *self._parameters("lognormal", size, *parameters))

    def exponential(self, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Exponential, with mean `scale`."""
        return self._draw(_EXPONENTIAL, *self._parameters("exponential", size, ("scale", scale, NOT_NEGATIVE)))

    def rayleigh(self, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """The length of a pair of `normal(0, scale)`."""
        return self._draw(_RAYLEIGH, *self._parameters("rayleigh", size, ("scale", scale, NOT_NEGATIVE)))

    def weibull(self, a: ArrayLike, size: Size = None) -> Array:
        """A standard exponential to the power `1 / a`."""
        return self._draw(_WEIBULL, *self._parameters("weibull", size, ("a", a, NOT_NEGATIVE)))

    def pareto(self, a: ArrayLike, size: Size = None) -> Array:
        """Pareto's distribution of the shape `a`, less 1, so that it starts at 0."""
        return self._draw(_PARETO, *self._parameters("pareto", size, ("a", a, POSITIVE)))

    def triangular(self, left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Size = None) -> Array:
        """Those whose density rises in a line from `left` to `mode`, and falls to `right`."""
        parameters = ("left", left, None), ("mode", mode, None), ("right", right, None)
        size, *corners = self._parameters("triangular", size, *parameters)
        _TRIANGLE.check("triangular", "left, mode and right", *corners)
        return self._draw(_TRIANGULAR, size, *corners)

    def standard_cauchy(self, size: Size = None) -> Array:
        """Cauchy's distribution, with quartiles at -1 and 1."""
        return self._draw(_CAUCHY, *self._parameters("standard_cauchy", size))

    def standard_gamma(self, shape: ArrayLike, size: Size = None, dtype: Any = None, out: Array | None = None) -> Array:
        """Gamma, with scale 1."""
        dtype, size = self._form("standard_gamma", size, dtype, out)[1], size if out is None else out.shape
        given = self._parameters("standard_gamma", size, ("shape", shape, NOT_NEGATIVE))
        return stored("standard_gamma", prim.exp(self._draw(LOG_GAMMA, *given, dtype=dtype)), out)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: Size = None) -> Array:
        """Gamma, with mean `shape * scale`."""
        parameters = ("shape", shape, NOT_NEGATIVE), ("scale", scale, NOT_NEGATIVE)
        size, shape, scale = self._parameters("gamma", size, *parameters)
        return wrapped(xp.exp(self._draw(LOG_GAMMA, size, shape)) * scale)

    def chisquare(self, df: ArrayLike, size: Size = None) -> Array:
        """The sum of the squares of `df` standard normals."""
        size, df = self._parameters("chisquare", size, ("df", df, POSITIVE))
        return wrapped(xp.exp(self._draw(LOG_GAMMA, size, df / 2)) * 2)

    def standard_t(self, df: ArrayLike, size: Size = None) -> Array:
        """Student's distribution, with `df` degrees of freedom."""
        size, df = self._parameters("standard_t", size, ("df", df, POSITIVE))
        return self._draw(_STUDENT, size, df, self._draw(LOG_GAMMA, size, df / 2))

    def beta(self, a: ArrayLike, b: ArrayLike, size: Size = None) -> Array:
        """Beta, with mean `a / (a + b)`."""
        size, a, b = self._parameters("beta", size, ("a", a, POSITIVE), ("b", b, POSITIVE))
        return wrapped(prim.sigmoid(self._draw(LOG_GAMMA, size, a) - self._draw(LOG_GAMMA, size, b)))

    def dirichlet(self, alpha: ArrayLike, size: Size = None) -> Array:
        """Shares that add up to 1 along a last axis, whose means are in proportion to the 1-D `alpha`."""
        shape, alpha = self._parameters("dirichlet", None, ("alpha", alpha, NOT_NEGATIVE))
        if len(shape) != 1:
            raise ShapeError(f"dirichlet: alpha must have one axis, but its shape is {shape}")
        logs = self._draw(LOG_GAMMA, (*as_shape(() if size is None else size, "dirichlet"), *shape), alpha)
        return wrapped(prim.exp(logs - prim.logsumexp(logs, -1, keepdims=True)))

    def geometric(self, p: ArrayLike, size: Size = None) -> Array:
        """The number of trials up to the first success, if each has the chance `p`."""
        return self._draw(_GEOMETRIC, *self._parameters("geometric", size, ("p", p, _CHANCE)), dtype=int64)

    def poisson(self, lam: ArrayLike = 1.0, size: Size = None) -> Array:
        """Counts of independent events, with mean `lam`."""
        return self._draw(POISSON, *self._parameters("poisson", size, ("lam", lam, _COUNT)), dtype=int64)

    def binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Array:
        """The number of successes in `n` trials, if each has the chance `p`."""
        given = self._parameters("binomial", size, ("n", n, _TRIALS[self._float]), ("p", p, FRACTION))
        return self._draw(BINOMIAL, *given, dtype=int64)

    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: Size = None) -> Array:
        """How `n` trials fall among the last axis of `pvals`, whose last chance is what the others leave.

        It draws a binomial for each.
        """
        FRACTION.check("multinomial", "pvals", pvals)
        chances = taken(taken(pvals, None, self.device), self._float)
        if not chances.ndim or not chances.shape[-1]:
            raise ShapeError(f"multinomial: pvals must have a last axis with some chances, got shape {chances.shape}")
        before = xp.cumulative_sum(chances[..., :-1], axis=-1, include_initial=True)
        _AT_MOST_ONE.check("multinomial", "pvals", before[..., -1])
        shares = xp.fmin(chances / xp.maximum(1 - before, 0), 1)
        left, counts = self.binomial(n, xp.ones_like(shares[..., 0]), size), []
        for outcome in range(chances.shape[-1] - 1):
            counts.append(self._draw(BINOMIAL, left.shape, left, shares[..., outcome], dtype=int64))
            left = wrapped(left - counts[-1])
        return wrapped(prim.stack([*counts, left], -1))

    def multivariate_normal(
        self,
        mean: ArrayLike,
        cov: ArrayLike,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Array:
        """Normal vectors along a last axis. LAPACK factorises `cov`, so under `jit` that must be on the host."""
        mean, factor = taken(mean, None, self.device), _square_root(cov, check_valid, tol, method)
        if factor.shape != mean.shape * 2:
            raise ShapeError(
                f"multivariate_normal: mean has shape {mean.shape}, which does not fit cov's {factor.shape}"
            )
        noise = self.standard_normal((*as_shape(() if size is None else size, "multivariate_normal"), mean.size))
        return wrapped(xp.matmul(noise, taken(factor.T, self._float, self.device)) + mean)


def _square_root(cov: ArrayLike, check_valid: str, tol: float, method: str) -> Any:
    """A matrix on the host, whose product with its transpose is `cov`."""
    if check_valid not in ("warn", "raise", "ignore") or method not in ("svd", "eigh", "cholesky"):
        raise OptionError(f"multivariate_normal: does not know check_valid={check_valid!r} with method={method!r}")
    matrix = np.asarray(downloaded(cov), float64)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise ShapeError(f"multivariate_normal: cov must be a square matrix, but its shape is {matrix.shape}")
    if method == "cholesky":
        return np.linalg.cholesky(matrix)
    values, vectors = np.linalg.eigh(matrix)
    factor = vectors * np.sqrt(abs(values))
    if check_valid != "ignore" and not np.allclose(factor @ factor.T, matrix, tol, tol):
        message = "multivariate_normal: cov is not symmetric and positive semidefinite"
        if check_valid == "raise":
            raise OptionError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return factor
