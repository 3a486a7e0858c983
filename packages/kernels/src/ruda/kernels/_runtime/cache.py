"""Checksummed files that are only ever a cache: no fault in them, or in their folder, fails a call."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from ruda.core import OptionError

# The sections of the cache, each a folder.
KERNELS, WINNERS = "kernels", "tuning"

_SUFFIX = ".ruda"
_DIGEST_BYTES = 32
_DEFAULT_MIB = 1024

# How much this process may store in a folder, under a limit, before it looks at the folder's size again.
_room: dict[tuple[Path, int], int] = {}


def folder() -> Path:
    return Path(os.environ.get("RUDA_CACHE_DIR") or platformdirs.user_cache_dir("ruda")).expanduser()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(name: str, section: str) -> Path:
    return folder() / section / f"{name}{_SUFFIX}"


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str, section: str = KERNELS) -> bytes | None:
    path, data = _path(name, section), b""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        os.utime(path)
    payload = data[_DIGEST_BYTES:]
    return payload if data[:_DIGEST_BYTES] == _digest(name, payload) else None


def store(name: str, payload: bytes, section: str = KERNELS) -> None:
    path = _path(name, section)
    partial = path.with_name(f"{name}-{os.urandom(6).hex()}{_SUFFIX}")
    _make_room(_DIGEST_BYTES + len(payload))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(name, payload) + payload)
        partial.replace(path)
    except OSError:
        discard(partial)


def is_cold() -> bool:
    """Whether no kernel has been stored yet."""
    with contextlib.suppress(OSError), os.scandir(folder() / KERNELS) as found:
        return next(found, None) is None
    return True


def entries(sections: Iterable[str] = (KERNELS, WINNERS)) -> dict[Path, int]:
    """Each file of the cache, with its size."""
    return {path: status.st_size for path, status in _statuses(sections).items()}


def _statuses(sections: Iterable[str] = (KERNELS, WINNERS)) -> dict[Path, os.stat_result]:
    found = {}
    for section in sections:
        with contextlib.suppress(OSError):
            for path in (folder() / section).glob(f"*{_SUFFIX}"):
                with contextlib.suppress(OSError):
                    found[path] = path.stat()
    return found


def discard(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _limit() -> int:
    setting = os.environ.get("RUDA_CACHE_MIB", "").strip() or str(_DEFAULT_MIB)
    if not setting.isdecimal():
        raise OptionError(f"RUDA_CACHE_MIB must be a whole number of MiB, got {setting!r}")
    return int(setting) << 20


def _make_room(nbytes: int) -> None:
    """Drop the entries that were used longest ago. Listing them is slow, so a tenth of the limit is freed at a time."""
    limit = _limit()
    bound = folder(), limit
    _room[bound] = _room.get(bound, 0) - nbytes
    if _room[bound] < 0:
        found, _room[bound] = _statuses(), limit // 10
        excess = sum(status.st_size for status in found.values()) + nbytes + _room[bound] - limit
        for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
            if excess > 0 and discard(path):
                excess -= found[path].st_size
