"""The device's generators. Each draw gets a stream of its own, named by the seed and the number of draws before it."""

import copyreg
import secrets
import weakref
from typing import Any, Self

import torch
from torch import _weights_only_unpickler

from ruda.torch._requirement import IS_KNOWN, RELEASE
from ruda.torch._stand_ins import stand_in
from ruda.torch._tensors import DEVICE, check_device
from ruda.torch._tracing import hide_methods

_MASK = 2**64 - 1
# A kernel is given a new Python object for the C++ generator, by whose address it finds ours.
_BY_ADDRESS: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()


@hide_methods
class Generator(torch._C.Generator):
    """What `torch.Generator("ruda")` gives. To PyTorch's C++ it is one of the CPU's, which is seeded along with it."""

    def __new__(cls, device: Any = DEVICE) -> Self:
        return super().__new__(cls)

    def __init__(self, device: Any = DEVICE) -> None:
        check_device(torch.device(device))
        self._seed, self._draws = super().initial_seed(), 0
        _BY_ADDRESS[self._cdata] = self  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE

    def _stream(self) -> int:
        return (self._seed * 0xD1342543DE82EF95 + self._draws * 0x9E3779B97F4A7C15) & _MASK

    def _move_to(self, seed: int, draws: int) -> Self:
        self._seed, self._draws = seed & _MASK, draws & _MASK
        super().manual_seed(self._stream())
        return self

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)  # It checks the number, and wraps a negative one around.
        return self._move_to(super().initial_seed(), 0)

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._draws

    def set_offset(self, offset: int) -> Self:
        return self._move_to(self._seed, offset)

    def get_state(self) -> torch.Tensor:
        state = (self._draws << 64 | self._seed).to_bytes(16, "little")
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> Self:
        if (new_state.shape, new_state.dtype) != ((16,), torch.uint8):
            raise RuntimeError(
                f"the state of a ruda generator is 16 bytes, got {new_state.dtype} of shape {tuple(new_state.shape)}"
            )
        draws, seed = divmod(int.from_bytes(bytes(new_state.tolist()), "little"), 2**64)
        return self._move_to(seed, draws)

    def clone_state(self) -> "Generator":
        return Generator()._move_to(self._seed, self._draws)

    def __reduce__(self) -> Any:
        """The pickle names only `torch.Generator`."""
        return torch.Generator, (DEVICE,), (self._seed, self._draws)

    def __setstate__(self, state: Any) -> None:
        self._move_to(*state)


def drawn(generator: torch.Generator | None) -> int:
    """The seed of the next stream of `generator`, which may be another device's, or of the default one."""
    ours = default if generator is None else _BY_ADDRESS.get(generator._cdata)  # type: ignore[attr-defined]
    if ours is None:
        return int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))  # type: ignore[union-attr]
    ours._draws += 1
    return ours._stream()


def _allowed_by_any_name() -> dict[str, Any]:
    """A program that lets `torch.load` make generators may have named the original class or the stand-in."""
    allowed: dict[str, Any] = _user_allowed()
    if torch.Generator in allowed.values():
        kinds = torch._C.Generator, torch.Generator, Generator
        allowed |= {f"{kind.__module__}.Generator": kind for kind in kinds}
    return allowed


default = Generator().manual_seed(torch.initial_seed())
stand_in(Generator, "cpu")
# Another device's generator would name the stand-in, and its pickle differ from that of PyTorch alone.
copyreg.pickle(torch._C.Generator, lambda x: (torch._C.Generator, *x.__reduce__()[1:]))
if IS_KNOWN:
    _user_allowed = _weights_only_unpickler._get_user_allowed_globals
    _weights_only_unpickler._get_user_allowed_globals = _allowed_by_any_name
if IS_KNOWN and RELEASE >= (2, 13):
    # Dynamo leaves a call with a generator to eager mode, but would put a subclass in its graph, as an opaque object.
    torch._library.opaque_object._OPAQUE_TYPES[Generator] = None  # type: ignore[assignment]
