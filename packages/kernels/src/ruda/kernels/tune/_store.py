"""Winners on disk, one checksummed file for each."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np

from ruda.core import OptionError
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.interface import Runtime


class TuningProblem(NamedTuple):
    """What a winner is the winner of."""

    tuner: str
    device: str
    driver: str
    schedule: str
    limits: str
    key: str

    @classmethod
    def on(cls, runtime: Runtime, tuner: str, key: str) -> "TuningProblem":
        device = runtime.device
        name = f"{device.backend} {device.name}"
        return cls(tuner, name, device.driver, runtime.schedule, repr(runtime.limits), key)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`seconds` has each timed candidate. The entry holds while each in `sources` has one of its hashes there."""

    problem: TuningProblem
    winner: str
    seconds: dict[str, float]
    sources: dict[str, list[str]]

    def times(self) -> str:
        ranked = sorted(self.seconds.items(), key=lambda item: item[1])
        return ", ".join(f"{name} {1e3 * seconds:.4g} ms" for name, seconds in ranked)


def key_text(key: object, tuner: str) -> str:
    """A key as it is stored, which is the same in every process."""
    if isinstance(key, tuple):
        return f"({', '.join([str(part) if type(part) is int else key_text(part, tuner) for part in key])})"
    if isinstance(key, str):
        return str.__repr__(key)
    if key is None or isinstance(key, bool | np.bool_ | np.dtype):
        return str(key)
    if isinstance(key, int | np.integer):
        return str(int(key))
    raise OptionError(f"{tuner}: a key is made of ints, strings, bools, dtypes, None and tuples, but it has {key!r}")


def _read(name: str) -> Entry | None:
    payload = cache.load(name, cache.WINNERS)
    if payload is None:
        return None
    try:
        fields = json.loads(payload)
        problem = TuningProblem(*map(str, fields["problem"]))
        seconds = {candidate: float(time) for candidate, time in fields["seconds"].items()}
        sources = {candidate: list(map(str, hashes)) for candidate, hashes in fields["sources"].items()}
        return Entry(problem, str(fields["winner"]), seconds, sources) if fields["winner"] in sources else None
    except (ValueError, TypeError, LookupError, AttributeError):
        return None  # Another version wrote it.


def load(problem: TuningProblem) -> Entry | None:
    return _read(cache.key(*problem))


def save(entry: Entry) -> None:
    cache.store(cache.key(*entry.problem), json.dumps(dataclasses.asdict(entry)).encode(), cache.WINNERS)


def entries() -> list[Entry]:
    found = (_read(path.stem) for path in cache.entries([cache.WINNERS]))
    return sorted((entry for entry in found if entry is not None), key=lambda entry: entry.problem)
