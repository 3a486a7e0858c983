"""The factors of a transform's length."""

import functools


@functools.lru_cache(maxsize=1024)
def prime_factors(n: int) -> tuple[int, ...]:
    """In rising order, with repeats."""
    found, prime = [], 2
    while prime * prime <= n:
        if n % prime:
            prime += 1
        else:
            found.append(prime)
            n //= prime
    return (*found, n) if n > 1 else tuple(found)


def largest_prime(n: int) -> int:
    return max(prime_factors(n), default=1)


def divisors(n: int) -> list[int]:
    found = {1}
    for prime in prime_factors(n):
        found |= {divisor * prime for divisor in found}
    return sorted(found)


@functools.lru_cache(maxsize=4096)
def radices(n: int, choices: tuple[int, ...]) -> tuple[int, ...]:
    """The fewest and most even factors among `choices`, largest first. A prime that is not there stands alone."""
    ways = [(radix, *radices(n // radix, choices)) for radix in choices if n % radix == 0]
    best = min(ways, key=lambda way: (len(way), sum(way)), default=prime_factors(n))
    return tuple(sorted(best, reverse=True))


def convolution_length(least: int) -> int:
    """A fast length of at least `least`. There are four to an octave, so that many lengths share one."""
    unit = 1 << max(least.bit_length() - 3, 0)
    return -(-least // unit) * unit
