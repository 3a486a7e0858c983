"""NumPy programs on `ruda.array`, plain and under `jit`: beside NumPy with SciPy's threaded FFT, and JAX's `jit`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import ruda.array
from benchmarks import array_programs as programs
from benchmarks.array_programs import Library, Program
from benchmarks.method import Row, Setting, carrying_on, check, left_out, repeats_for, row_of, seconds
from ruda.kernels import get_runtime, jit, synchronize

_PROGRAMS: dict[str, Callable[[Library, str], Program]] = {
    "Navier-Stokes, 128²": functools.partial(programs.navier_stokes, n=128),
    "Navier-Stokes, 1024²": functools.partial(programs.navier_stokes, n=1024),
    "Richardson-Lucy, 1080×1920": functools.partial(programs.richardson_lucy, height=1080, width=1920),
    "k-means, 100000×8, 16 centres": functools.partial(programs.k_means, count=100_000, features=8, clusters=16),
    "Stencil by slices, 2048²": functools.partial(programs.heat_by_slices, n=2048),
    "Stencil by rolls, 2048²": functools.partial(programs.heat_by_rolls, n=2048),
}
# Each group compares one of our sides with one peer.
GROUPS = {"arrays": ("jit", "NumPy"), "arrays beside JAX": ("jit", "JAX"), "arrays without jit": ("plain", "NumPy")}


def _assigned(x: Any, key: Any, value: Any) -> Any:
    x[key] = value
    return x


def _on_numpy(make: Callable[[Library], Program]) -> Callable[[], Any]:
    import scipy.fft

    step, arguments = make(Library(np, scipy.fft, _assigned))
    return scipy.fft.set_workers(-1)(lambda: step(*arguments))  # type: ignore[no-any-return]


@functools.cache
def _jax() -> Any:
    try:
        import jax
    except ImportError as error:
        left_out("JAX", str(error))
        return None
    jax.config.update("jax_enable_x64", True)
    return jax


def _on_jax(make: Callable[[Library], Program]) -> Callable[[], Any]:
    jax = _jax()
    step, arguments = make(Library(jax.numpy, jax.numpy.fft, lambda x, key, value: x.at[key].set(value)))
    compiled = jax.jit(step)
    return lambda: compiled(*arguments).block_until_ready()


def _times(name: str, make: Callable[[Library], Program], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds, in each round."""
    step, arguments = make(Library(ruda.array, ruda.array.fft, _assigned))
    sides = {"jit": functools.partial(jit(step), *arguments), "plain": functools.partial(step, *arguments)}
    calls: dict[str, Callable[[], Any]] = {**sides, "NumPy": _on_numpy(make)}
    if _jax():
        calls["JAX"] = _on_jax(make)
    expected = torch.from_numpy(calls["NumPy"]())
    for side, call in calls.items():
        check(f"{name}, {side}", torch.from_numpy(np.array(call())), expected)
    timers = [functools.partial(seconds, x, synchronize, repeats_for(x, synchronize)) for x in calls.values()]
    by_round = [[timer() for timer in timers] for _ in range(rounds)]
    get_runtime().empty_cache()
    return dict(zip(calls, map(list, zip(*by_round, strict=True)), strict=True))


@functools.cache
def _measured(setting: Setting) -> dict[str, dict[str, list[float]]]:
    found = {}
    for dtype in ("float64", "float32") if get_runtime().limits.float64 else ("float32",):
        for title, make in _PROGRAMS.items():
            if setting.pattern in (name := f"{title}, {dtype}"):
                with carrying_on(f"arrays: {name}"):
                    found[name] = _times(name, functools.partial(make, dtype=dtype), setting.rounds)  # type: ignore[call-arg]
    return found


def rows(group: str, setting: Setting) -> Iterator[Row]:
    """Those of one of `GROUPS`. All three come from the same rounds."""
    ours, peer = GROUPS[group]
    for name, times in _measured(setting).items():
        if peer in times:
            yield row_of(group, name, times[ours], {"": times[peer]})
