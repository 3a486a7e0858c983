"""Simulate two-dimensional turbulence with a spectral method, and draw its vorticity.

The solver is ordinary NumPy code. `--backend` only chooses what `xp` is, and whether the time step is jitted.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import track

import ruda.array
from ruda.core import RudaError
from ruda.kernels import get_runtime, jit

try:
    from PIL import Image
except ModuleNotFoundError as error:
    sys.exit(f'flow: {error.name} is missing; run pip install ".[examples]" in ruda\'s source folder')

# The eddies that the flow starts with have about this many waves to a side.
_WAVES = 6
_STEPS_BETWEEN_CHECKS = 10
_COLOURS = np.array([(5, 30, 90), (60, 140, 200), (250, 250, 245), (225, 100, 60), (110, 0, 30)])


def eddies(n: int, seed: int) -> NDArray[np.float64]:
    """Random vorticity on an `n` by `n` grid, whose root mean square is 5."""
    k = np.hypot(np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n))
    noise = np.fft.rfft2(np.random.default_rng(seed).standard_normal((n, n)))
    field = np.fft.irfft2(noise * k**2 * np.exp(-((k / _WAVES) ** 2)), (n, n))
    return field * (5 / float(field.std()))


class Flow:
    """The Navier-Stokes equations in a periodic square of side 2π, for the spectrum `w` of the vorticity."""

    def __init__(self, xp: Any, n: int, viscosity: float, dtype: str) -> None:
        self.xp, self.shape = xp, (n, n)
        self.ky = xp.fft.fftfreq(n, 1 / n).astype(dtype)[:, None]
        self.kx = xp.fft.rfftfreq(n, 1 / n).astype(dtype)
        k2 = self.kx**2 + self.ky**2
        self.friction, self.to_stream = viscosity * k2, 1 / xp.where(k2 == 0, 1, k2)
        # The two-thirds rule keeps products from aliasing.
        self.kept = (self.kx < n / 3) & (abs(self.ky) < n / 3)

    def field(self, spectrum: Any) -> Any:
        return self.xp.fft.irfft2(spectrum, self.shape)

    def velocity(self, w: Any) -> tuple[Any, Any]:
        stream = w * self.to_stream
        return self.field(1j * self.ky * stream), self.field(-1j * self.kx * stream)

    def advection(self, w: Any) -> Any:
        u, v = self.velocity(w)
        return -self.xp.fft.rfft2(u * self.field(1j * self.kx * w) + v * self.field(1j * self.ky * w)) * self.kept

    def step(self, w: Any, dt: float) -> Any:
        """Fourth-order Runge-Kutta, with the friction integrated exactly."""
        decay = self.xp.exp(-self.friction * (dt / 2))
        a = self.advection(w)
        b = self.advection(decay * (w + dt / 2 * a))
        c = self.advection(decay * w + dt / 2 * b)
        d = self.advection(decay * (decay * w + dt * c))
        return decay * (decay * (w + dt / 6 * a) + dt / 3 * (b + c)) + dt / 6 * d

    def time_step(self, w: Any) -> float:
        """That in which the fastest fluid crosses half a cell, and at most 0.05."""
        u, v = self.velocity(w)
        return 1 / max(float((abs(u) + abs(v)).max()) * self.shape[0] / math.pi, 20)


def simulate(flow: Flow, step: Callable[[Any, float], Any], vorticity: Any, steps: int) -> tuple[Any, float]:
    """The vorticity after so many steps, and the time that has then passed."""
    w, now, dt = flow.xp.fft.rfft2(flow.xp.asarray(vorticity)) * flow.kept, 0.0, 0.0
    for number in track(range(steps), "Flowing", transient=True):
        if number % _STEPS_BETWEEN_CHECKS == 0:
            dt = flow.time_step(w)
        w, now = step(w, dt), now + dt
    return flow.field(w), now


def picture_of(vorticity: NDArray[Any]) -> Image.Image:
    """Red turns anticlockwise, and blue clockwise."""
    shades = np.tanh(vorticity[::-1] / (2.5 * vorticity.std() or 1))
    channels = [np.interp(shades, np.linspace(-1, 1, len(_COLOURS)), part) for part in _COLOURS.T]
    return Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))


def run(args: argparse.Namespace) -> str:
    on_ruda = args.backend == "ruda"
    dtype = args.dtype or ("float64" if not on_ruda or get_runtime().limits.float64 else "float32")
    began, flow = time.perf_counter(), Flow(ruda.array if on_ruda else np, args.size, args.viscosity, dtype)
    start = eddies(args.size, args.seed).astype(dtype)
    vorticity, now = simulate(flow, jit(flow.step) if on_ruda else flow.step, start, args.steps)
    image, took = picture_of(np.asarray(vorticity)), time.perf_counter() - began
    with args.picture.open("wb" if args.overwrite else "xb") as file:
        image.save(file, "PNG")
    where = get_runtime().device.name if on_ruda else "NumPy"
    return f"{args.picture}: {args.steps} steps to t = {now:.3f} in {took:.1f} s, in {dtype} on {where}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("flow.png"), help="default: flow.png")
    parser.add_argument("--backend", choices=("ruda", "numpy"), default="ruda", help="default: ruda")
    parser.add_argument("--size", type=int, default=256, metavar="N", help="points to a side (default: 256)")
    parser.add_argument("--steps", type=int, default=1500, metavar="N", help="default: 1500")
    parser.add_argument("--viscosity", type=float, default=3e-4, metavar="NU", help="default: 0.0003")
    parser.add_argument("--dtype", choices=("float64", "float32"), help="default: float64, if the device has it")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the first eddies (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")
    args = parser.parse_args(arguments)
    if args.size < 4 or min(args.steps, args.seed) < 0 or not 0 <= args.viscosity < 1e6:
        parser.error("--size must be at least 4, --steps and --seed at least 0, and --viscosity from 0 to a million")
    if args.picture.suffix.lower() != ".png":
        parser.error(f"give the picture a name that ends in .png, not {args.picture}")
    if os.path.lexists(args.picture) and not args.overwrite:
        parser.error(f"{args.picture} exists; give the picture another name, or pass --overwrite")
    if os.path.isdir(args.picture) or not os.access(args.picture.parent, os.W_OK):
        parser.error(f"{args.picture} cannot be written; name a file in a folder that exists and is yours")
    try:
        print(run(args))
    except (RudaError, OSError, MemoryError) as error:
        print(f"flow: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
