"""Nodes that are recorded together, once for each set of layouts that is worth it, and then replayed."""

import logging
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.fx import Node

from ruda.kernels.storage import ALIGNMENT_CLASSES
from ruda.torch._compile.nodes import Part, Values, example, is_on_device
from ruda.torch._compile.policy import Policy
from ruda.torch._compile.recorded import Operands, Recorded, log
from ruda.torch._tensors import DEVICE

_MOST_RECORDINGS = 32

_offset: Any = torch.Tensor.storage_offset
_storage = torch.Tensor.untyped_storage
_memory, _nbytes = operator.attrgetter("_ruda"), operator.attrgetter("nbytes")
_fp32_precision = torch._C._get_fp32_precision_getter


class _Latest(NamedTuple):
    """What the last replay was given. Comparing with it takes a tenth of the time that making a key does."""

    recorded: Recorded
    guards: Any
    details: tuple[Any, ...]


class Region(Part):
    """Tensors on the host are uploaded at each call, but for 0-d ones, whose numbers become arguments of kernels."""

    def __init__(self, nodes: Sequence[Node], name: str, steady: Collection[Node]) -> None:
        super().__init__(nodes)
        self._name, self._steady, self._policy = name, steady, Policy()
        tensors = [x for x in self.inputs if isinstance(example(x), torch.Tensor)]
        on_host = [x for x in tensors if not is_on_device(example(x))]
        self._tensors = [x for x in tensors if is_on_device(example(x))]
        self._uploads = [x for x in on_host if example(x).ndim]
        self._scalars = [x for x in on_host if not example(x).ndim]
        self._numbers = [x for x in self.inputs if not isinstance(example(x), torch.Tensor)]
        # `as_strided` counts from the start of the storage, so a recording of it holds only where its inputs then lay.
        self._sees_offsets = any(getattr(x.target, "_opname", "").startswith("as_strided") for x in nodes)
        # The inputs that nothing needs after a call, and whose memory it may reuse.
        self.donated: Collection[Node] = ()
        # The one that was used longest ago comes first.
        self._recordings: dict[Hashable, Recorded] = {}
        self._latest: _Latest | None = None

    def replay(self, values: Values) -> bool:
        """Do what a call does, and say so; or else do nothing, and leave these inputs to run eagerly."""
        self._policy.calls += 1
        tensors = [*map(values.__getitem__, self._tensors), *[values[x].to(DEVICE) for x in self._uploads]]
        storages = [*map(_memory, map(_storage, tensors))]

        def let_go(positions: Collection[int]) -> None:
            for at in positions:
                tensors[at] = storages[at] = values[self._tensors[at]] = None

        scalars = [values[x].item() for x in self._scalars]
        operands = Operands(tensors, storages, [*map(_offset, tensors)], scalars, let_go)
        # As text, a NaN equals itself and the zeros differ.
        numbers = repr([values[x] for x in self._numbers])
        settings = numbers, torch.get_default_dtype(), _fp32_precision("cuda", "matmul")
        details, latest, results = (settings, operands.offsets, [*map(_nbytes, storages)]), self._latest, None
        if latest is not None and latest.details == details and latest.guards.check(*tensors):
            results = latest.recorded(operands)
        # A storage that was resized to nothing is for an eager operator to complain of.
        elif any(x.numel() and not storage.nbytes for x, storage in zip(tensors, storages, strict=True)):
            return False
        if results is None:
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            recorded, results = self._by_key(values, operands, settings)
            if recorded is None or results is None:
                return False
            self._latest = _Latest(recorded, guards, details)
        values.update(zip(self.outputs, results, strict=True))
        return True

    def _by_key(self, values: Values, operands: Operands, settings: Hashable) -> tuple[Recorded | None, Any]:
        """The recording that has served the call, which may be a new one, and its results."""
        layouts = [(x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()) for x in operands.tensors]
        key = settings, *layouts, *[at if self._sees_offsets else at % ALIGNMENT_CLASSES for at in operands.offsets]
        recorded = self._recordings.get(key)
        if recorded is None or (results := recorded(operands)) is None:
            if not self._policy.admits(key):
                return None, None
            recorded = self._record(values, operands)
            # Only this call may be its first, which takes the numbers and the seeds of the trace.
            if (results := recorded(operands)) is None:
                return None, None
        self._recordings.pop(key, None)
        self._recordings[key] = recorded
        for oldest in list(self._recordings)[:-_MOST_RECORDINGS]:
            self._recordings.pop(oldest, None)
        return recorded, results

    def _record(self, values: Values, operands: Operands) -> Recorded:
        tensors = dict(zip(self._tensors + self._uploads, operands.tensors, strict=True))
        scalars, numbers = ({x: values[x] for x in nodes} for nodes in (self._scalars, self._numbers))
        recorded = Recorded(self, tensors, scalars, numbers, self._steady, donated=self.donated)
        if log.isEnabledFor(logging.INFO):
            log.info("%s graph, %d operators: %s", self._name, len(self.nodes), recorded.explain())
        return recorded
