"""The distributions, and building them."""

import subprocess
import sys

BELOW = {"core": [], "kernels": ["core"], "prim": ["core", "kernels"], "dnn": ["core", "kernels", "prim"]}
BELOW["fft"] = ["core", "kernels"]
BELOW |= {key: list(BELOW) for key in ("array", "torch")}


def build(project, output, target="wheel"):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", output]
    run = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    (built,) = output.iterdir()
    return built
