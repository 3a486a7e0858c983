"""Runs Python in a new process, for what depends on start-up or could crash."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, timeout=300, **variables):
    """A variable of None is unset."""
    env = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=timeout, check=False)


def script(code, **variables):
    """What `code` prints. It must succeed, with numpy as `np` and `ruda.kernels` as `rk`."""
    run = python("-c", "import numpy as np, ruda.kernels as rk\n" + textwrap.dedent(code), **variables)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


def example(name, *args, **variables):
    """Runs an example in a process where PyTorch cannot be imported."""
    code = "import runpy, sys; sys.modules['torch'] = None; sys.path.insert(0, 'examples'); "
    code += f"runpy.run_path('examples/{name}.py', run_name='__main__')"
    return python("-c", code, *args, **variables)


def ruda(*args, **variables):
    return python("-c", "import sys; from ruda.kernels._cli import main; sys.exit(main())", *args, **variables)


def torchrun(*args, preload=()):
    """Two ranks, on loopback. With modules to `preload`, they are forked from a launcher that has imported those."""
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    launcher = "-m", "torch.distributed.run"
    if preload:
        code = f"import gc; gc.disable(); import {', '.join(preload)}; gc.freeze(); gc.enable(); "
        launcher = "-c", code + "from torch.distributed.run import main; main()", "--start-method=fork", "--run-path"
    return python(*launcher, *options, *args, GLOO_SOCKET_IFNAME="lo")
