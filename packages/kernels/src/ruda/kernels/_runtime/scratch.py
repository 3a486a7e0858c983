"""A folder for this process alone, for libraries that trust their files: PoCL aborts if one is missing or cut short.

So it lies apart from the cache, which users may delete or fill at any time, unless there is nowhere else.

It is in the first of `TMPDIR`, `/dev/shm` and the cache that has 32 MiB free and allows code to run, and is removed at
exit.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path

from ruda.core import DeviceError
from ruda.kernels._runtime import cache, process

_PREFIX = "ruda-scratch-"
_WANTED_BYTES, _LEAST_BYTES = 2**25, 2**22
_ABANDONED_SECONDS = 7 * 24 * 3600


def _is_suitable(parent: Path) -> bool:
    """Drivers load code from the folder, which a file system mounted with noexec forbids."""
    is_noexec = hasattr(os, "ST_NOEXEC") and os.statvfs(parent).f_flag & os.ST_NOEXEC
    return not is_noexec and shutil.disk_usage(parent).free >= _WANTED_BYTES


@functools.cache
def folder() -> str | None:
    for find in (tempfile.gettempdir, lambda: "/dev/shm", _in_cache):
        with contextlib.suppress(OSError):
            if _is_suitable(parent := Path(find()).absolute()):
                _sweep(parent)
                path = tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=parent)
                process.at_exit(functools.partial(shutil.rmtree, path, ignore_errors=True))
                return path
    return None


def _in_cache() -> Path:
    (path := cache.folder() / "scratch").mkdir(parents=True, exist_ok=True)
    return path


def with_room() -> str:
    """The folder, for a driver that is about to write a kernel there."""
    if (path := folder()) is not None:
        with contextlib.suppress(OSError):
            os.makedirs(path, mode=0o700, exist_ok=True)
            # If the folder was deleted, another user may have made one of its name.
            if os.lstat(path).st_uid == os.getuid() and shutil.disk_usage(path).free >= _LEAST_BYTES:
                return path
    raise DeviceError(
        f"PoCL has no room for its kernels in {path or 'the temporary folder'}; free some space, or set TMPDIR to "
        f"a folder with {_WANTED_BYTES >> 20} MiB free that is not mounted with noexec"
    )


def _sweep(parent: Path) -> None:
    """Remove what killed processes left."""
    for path in parent.glob(f"{_PREFIX}*-*"):
        with contextlib.suppress(OSError):
            is_running = Path("/proc", path.name.removeprefix(_PREFIX).partition("-")[0]).exists()
            if not is_running and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path)
