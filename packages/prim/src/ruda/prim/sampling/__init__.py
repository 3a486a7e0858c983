"""What random distributions are made of, for the libraries that have generators: `ruda.array` and the PyTorch device.

A sampler fills a tensor from the stream that a seed names: an integer below 2**64, or a uint64 tensor of one element.
"""

from ruda.prim.sampling._rejection import BINOMIAL, LOG_GAMMA, POISSON
from ruda.prim.sampling._samplers import MOST_AT_ONCE, RejectionSampler, Sampler, bounded_integer, standard_exponential

__all__ = [
    "BINOMIAL",
    "LOG_GAMMA",
    "MOST_AT_ONCE",
    "POISSON",
    "RejectionSampler",
    "Sampler",
    "bounded_integer",
    "standard_exponential",
]
