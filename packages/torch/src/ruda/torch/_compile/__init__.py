"""The back end of `torch.compile`. Importing this only puts it in place; the rest is imported when it is first used.

PyTorch's ways to name a back end all import Dynamo, which takes seconds, and a library that asks for "inductor" means
the default. So this wraps the two classes of which `torch.compile` makes its back ends.
"""

from typing import Any

import torch

_Inductor: Any = torch._TorchCompileInductorWrapper
_Named: Any = torch._TorchCompileWrapper
_with_inductor, _look_up = _Inductor.__call__, _Named.__init__


def _by_device(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    from ruda.torch._compile.backend import compiled, uses_device

    return compiled(graph, inputs) if uses_device(graph) else _with_inductor(self, graph, inputs, **options)


def _settings(self: Any) -> Any:
    """The same as PyTorch's method, which imports all of Inductor for it."""
    from torch._inductor import config

    with config.patch(self.config):
        return config.get_config_copy()


def ruda(graph: Any, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None) -> Any:
    """The mode and the options are for Inductor, which gets the graphs that do not use our device."""
    return _Inductor(mode, options, None)(graph, inputs)


def _look_up_ours_too(self: Any, backend: Any, *options: Any) -> None:
    _look_up(self, ruda if backend == "ruda" else backend, *options)


_Inductor.__call__, _Inductor.get_compiler_config = _by_device, _settings
_Named.__init__ = _look_up_ours_too
