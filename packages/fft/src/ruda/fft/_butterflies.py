"""Generates the straight-line code of short transforms, and the step between real and complex spectra."""

import cmath
import math
from collections.abc import Sequence

from ruda.fft._lengths import prime_factors
from ruda.kernels.dsl.complex import Complex


def _turned(z: Complex, k: int, n: int) -> Complex:
    """`z * exp(-2πi k / n)`, with no multiplication for a quarter turn."""
    if 4 * k % n:
        return z * cmath.exp(-2j * math.pi * k / n)
    for _ in range(4 * k // n % 4):
        z = Complex(z.imag, -z.real)
    return z


def conjugate_pair(even: Complex, odd: Complex) -> tuple[Complex, Complex]:
    """Bins `k` and `-k`, from the sums of their cosine terms and of their sine terms."""
    turned = _turned(odd, 1, 4)
    return even + turned, even - turned


def _odd_prime(x: Sequence[Complex]) -> list[Complex]:
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    out = [sum(sums, x[0])] * n
    for k in half:
        angles = [2 * math.pi * (j * k % n) / n for j in half]
        even = sum((z * math.cos(angle) for z, angle in zip(sums, angles, strict=True)), x[0])
        first, *rest = (z * math.sin(angle) for z, angle in zip(differences, angles, strict=True))
        out[k], out[-k] = conjugate_pair(even, sum(rest, first))
    return out


def _coprime(x: Sequence[Complex], a: int, b: int) -> list[Complex]:
    """Good and Thomas's order of indices, which needs no twiddles."""
    columns = [dft([x[(i * b + j * a) % (a * b)] for i in range(a)]) for j in range(b)]
    rows = [dft([column[k] for column in columns]) for k in range(a)]
    return [rows[k % a][k % b] for k in range(a * b)]


def _twiddled(x: Sequence[Complex], a: int, b: int) -> list[Complex]:
    columns = [dft(x[j::b]) for j in range(b)]
    rows = [dft([_turned(column[k], j * k, a * b) for j, column in enumerate(columns)]) for k in range(a)]
    return [rows[k % a][k // a] for k in range(a * b)]


def dft(x: Sequence[Complex]) -> list[Complex]:
    """The forward transform of a few values."""
    n, primes = len(x), prime_factors(len(x))
    if n <= 2:
        return [x[0] + x[1], x[0] - x[1]] if n == 2 else list(x)
    if len(primes) == 1:
        return _odd_prime(x)
    power = primes[0] ** primes.count(primes[0])
    if power < n:
        return _coprime(x, power, n // power)
    first = primes[0] ** (len(primes) // 2)
    return _twiddled(x, first, n // first)


def folded(z: Complex, mirror: Complex, twiddle: Complex) -> tuple[Complex, Complex]:
    """Takes bins `k` and `m - k` between the spectrum of `2m` real numbers and that of their `m` pairs.

    `twiddle` comes from `fold_twiddles`. Forward, the results are twice too large.
    """
    even, odd = z + mirror.conj(), (z - mirror.conj()) * twiddle
    return even + odd, Complex(even.real - odd.real, odd.imag - even.imag)
