"""Files and text, which NumPy reads and writes. Numbers that are read go to the device, in its widest types at most."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from ruda.array._array import Array
from ruda.array._operands import ArrayLike, downloaded, uploaded
from ruda.core import OptionError


class Archive(Mapping[str, Any]):
    """The arrays of an .npz file by name, each of which is read when it is asked for."""

    def __init__(self, archive: Any) -> None:
        self._archive, self.close = archive, archive.close
        self.files: list[str] = archive.files

    def __getitem__(self, name: str) -> Any:
        return uploaded(self._archive[name])

    def __contains__(self, name: object) -> bool:
        return name in self._archive

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(file: Any, mmap_mode: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The array in an .npy file, or a mapping of those in an .npz file. Strings, records and objects stay on the host.

    A device without float64 gets float32, as from `loadtxt` and its kin.
    """
    if mmap_mode not in (None, "r", "c"):
        raise OptionError(f"load: mmap_mode={mmap_mode!r} is not supported, as a write would not reach the file")
    found = np.load(file, mmap_mode, *args, **kwargs)
    if isinstance(found, np.lib.npyio.NpzFile):
        return Archive(found)
    return uploaded(found) if isinstance(found, np.ndarray) else found


def loadtxt(fname: Any, *args: Any, **kwargs: Any) -> Any:
    """The table in a text file, with NumPy's options."""
    return uploaded(np.loadtxt(fname, *args, **kwargs))


def genfromtxt(fname: Any, *args: Any, **kwargs: Any) -> Any:
    """The table in a text file that may lack some values, with NumPy's options."""
    return uploaded(np.genfromtxt(fname, *args, **kwargs))


def fromfile(file: Any, dtype: Any = float, count: int = -1, sep: str = "", offset: int = 0) -> Any:
    """A vector of the elements in a binary file, or with a `sep` in a text file."""
    return uploaded(np.fromfile(file, dtype, count, sep, offset))


def fromstring(string: Any, dtype: Any = float, count: int = -1, *, sep: str) -> Array:
    """A vector of the numbers in a text, between which is `sep`."""
    return uploaded(np.fromstring(string, dtype, count, sep=sep))  # type: ignore[no-any-return]


def save(file: Any, arr: ArrayLike, *args: Any, **kwargs: Any) -> None:
    """Write an array to an .npy file."""
    np.save(file, downloaded(arr), *args, **kwargs)


def savez(file: Any, *args: ArrayLike, **kwds: ArrayLike) -> None:
    """Write arrays to an .npz file, under their keywords or as "arr_0" and so on."""
    np.savez(file, *map(downloaded, args), **{name: downloaded(x) for name, x in kwds.items()})


def savez_compressed(file: Any, *args: ArrayLike, **kwds: ArrayLike) -> None:
    """`savez`, with compression."""
    np.savez_compressed(file, *map(downloaded, args), **{name: downloaded(x) for name, x in kwds.items()})


def savetxt(fname: Any, X: ArrayLike, *args: Any, **kwargs: Any) -> None:
    """Write a vector or a matrix to a text file, with NumPy's options."""
    np.savetxt(fname, downloaded(X), *args, **kwargs)


def array2string(a: ArrayLike, *args: Any, **kwargs: Any) -> str:
    """The elements as text, with NumPy's options."""
    return np.array2string(np.asarray(a), *args, **kwargs)


def array_str(a: ArrayLike, *args: Any, **kwargs: Any) -> str:
    """`str(a)`, with NumPy's options."""
    return np.array_str(np.asarray(a), *args, **kwargs)
