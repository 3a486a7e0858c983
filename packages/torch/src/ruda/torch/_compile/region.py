"""A run of nodes that is recorded once for each set of layouts that is worth it, and replayed."""

import logging
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ruda.kernels.storage import ALIGNMENT_CLASSES
from ruda.torch._compile.nodes import Part, Values, example, is_on_device
from ruda.torch._compile.recording import Operands, Recorded
from ruda.torch._tensors import DEVICE

_log = logging.getLogger("ruda.compile")
_MOST_RECORDINGS = 16


class Region(Part):
    def __init__(self, nodes: Sequence[Node], name: str, steady: Collection[Node]) -> None:
        super().__init__(nodes)
        self._name, self._steady = name, steady
        tensors = [x for x in self.inputs if isinstance(example(x), torch.Tensor)]
        self._tensors = [x for x in tensors if is_on_device(example(x))]
        self._uploads = [x for x in tensors if not is_on_device(example(x))]
        self._others = [x for x in self.inputs if not isinstance(example(x), torch.Tensor)]
        self._recordings: dict[Hashable, Recorded] = {}

    def __call__(self, values: Values) -> None:
        tensors = [values[x] for x in self._tensors] + [values[x].to(DEVICE) for x in self._uploads]
        storages = [x.untyped_storage()._ruda for x in tensors]
        offsets = [x.storage_offset() for x in tensors]
        key = (
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            *[values[x] for x in self._others],
            *[(x.shape, x.stride(), x.dtype) for x in tensors],
            *[x % ALIGNMENT_CLASSES for x in offsets],
        )
        operands = Operands(tensors, storages, offsets)
        results: Any = (found := self._recordings.get(key)) and found(operands)
        if results is None:
            given = dict(zip(self._tensors + self._uploads, tensors, strict=True))
            found = Recorded(self, given, {x: values[x] for x in self._others}, self._steady)
            if len(self._recordings) >= _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = found
            if _log.isEnabledFor(logging.INFO):
                _log.info("recorded %d operators of a graph for %s: %s", len(self.nodes), self._name, found.explain())
            results = found(operands)
        values.update(zip(self.outputs, results, strict=True))
