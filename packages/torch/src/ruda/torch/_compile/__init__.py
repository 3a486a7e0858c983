"""The back end of `torch.compile`. Importing this only puts it in place; Dynamo is imported when it is first used.

PyTorch's ways to name a back end all import Dynamo, which takes seconds, and a library that asks for "inductor" means
the default. So this wraps the two classes of which `torch.compile` makes its back ends.
"""

from typing import Any

import torch

_Inductor: Any = torch._TorchCompileInductorWrapper
_Named: Any = torch._TorchCompileWrapper
_inductor, _look_up = _Inductor.__call__, _Named.__init__


def _by_device(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    from ruda.torch._compile.backend import compiled, uses_device

    return compiled(graph, inputs) if uses_device(graph) else _inductor(self, graph, inputs, **options)


def ruda(graph: Any, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None) -> Any:
    """The mode and the options are Inductor's, which gets the graphs that do not use our device."""
    return _Inductor(mode, options, None)(graph, inputs)


def _with_ours(self: Any, backend: Any, *options: Any) -> None:
    _look_up(self, ruda if isinstance(backend, str) and backend == "ruda" else backend, *options)


_Inductor.__call__, _Named.__init__ = _by_device, _with_ours
