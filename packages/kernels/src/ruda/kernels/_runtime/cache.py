"""Checksummed files that are only ever a cache: no fault in them, or in their folder, fails a call."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from ruda.kernels._runtime import process

# The sections of the cache, each a folder.
KERNELS, WINNERS = "kernels", "tuning"

_SUFFIX = ".ruda"
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 7 * 24 * 3600


def folder() -> Path:
    return Path(os.environ.get("RUDA_CACHE_DIR") or platformdirs.user_cache_dir("ruda")).expanduser()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(name: str, section: str) -> Path:
    return folder() / section / f"{name}{_SUFFIX}"


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str, section: str = KERNELS) -> bytes | None:
    try:
        data = _path(name, section).read_bytes()
    except OSError:
        return None
    payload = data[_DIGEST_BYTES:]
    return payload if data[:_DIGEST_BYTES] == _digest(name, payload) else None


def store(name: str, payload: bytes, section: str = KERNELS) -> None:
    path = _path(name, section)
    partial = path.with_name(f"{name}-{os.urandom(6).hex()}{_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(name, payload) + payload)
        partial.replace(path)
    except OSError:
        discard(partial)


def entries(sections: Iterable[str] = (KERNELS, WINNERS)) -> dict[Path, int]:
    """Each file of the cache, with its size."""
    found = {}
    for section in sections:
        with contextlib.suppress(OSError):
            for path in (folder() / section).glob(f"*{_SUFFIX}"):
                with contextlib.suppress(OSError):
                    found[path] = path.stat().st_size
    return found


def discard(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


@functools.cache
def scratch() -> str | None:
    """An empty folder for this process alone, for the caches of libraries that trust what they find."""
    # Ours comes first because drivers load code from this folder, and /tmp may be mounted noexec.
    for parent in (folder() / "scratch", None):
        with contextlib.suppress(OSError):
            if parent is not None:
                parent.mkdir(parents=True, exist_ok=True)
                _sweep(parent)
            path = tempfile.mkdtemp(prefix=f"ruda-{os.getpid()}-", dir=parent)
            process.at_exit(functools.partial(shutil.rmtree, path, ignore_errors=True))
            return os.path.abspath(path)
    return None


def _sweep(parent: Path) -> None:
    """Remove what killed processes left."""
    for path in parent.glob("ruda-*-*"):
        with contextlib.suppress(OSError):
            running = Path("/proc", path.name.split("-")[1]).exists()
            if not running and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path)
