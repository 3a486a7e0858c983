"""Which candidate a call gets: the plain one, a stored winner, or one that is found now."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ruda.core import OptionError, UnsupportedError
from ruda.kernels._ir import Function
from ruda.kernels._log import log
from ruda.kernels._runtime.array import DeviceArray, shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels.dsl._structs import leaves
from ruda.kernels.plan import plans
from ruda.kernels.plan._tracers import current_tracer
from ruda.kernels.tune import _store
from ruda.kernels.tune._race import Race
from ruda.kernels.tune._source import source_hash
from ruda.kernels.tune._store import Entry, TuningProblem
from ruda.kernels.tune._trial import REFUSALS, launched_by
from ruda.kernels.tune._tunables import Planned, Tunable, TunableSet

# Two tunings at once would time each other. It is re-entrant because a candidate may call a tuned operator.
_tuning = threading.RLock()
_MOST_HASHES = 64


def _setting() -> str:
    setting = os.environ.get("RUDA_AUTOTUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise OptionError(
            f"RUDA_AUTOTUNE must be 1 (tune), 0 (never use tuning) or unset (use stored winners), got {setting!r}"
        )
    return setting


@dataclass
class _Answer:
    """What this process holds to for one key. `given` has the names that callers got, and may have kept.

    `stored` is what the store had last. It `is_unchecked` until its kernels have been compared with the present ones.
    """

    problem: TuningProblem
    stored: Entry | None
    is_unchecked: bool
    entry: Entry | None = None
    attempted: bool = False
    given: set[str] = field(default_factory=set)


class _Question(NamedTuple):
    runtime: Runtime
    tunables: TunableSet
    offered: Sequence[Tunable]
    args: tuple[Any, ...]

    def accepted(self) -> list[Tunable]:
        return [candidate for candidate in self.offered if candidate._takes(self.args)]

    def hash(self, kernels: Iterable[Function]) -> str:
        names = [candidate.name for candidate in self.offered]
        return source_hash(self.runtime, kernels, names, self.tunables.tolerance)

    def sources(self, names: Collection[str]) -> dict[str, str]:
        """The present hash of each of these candidates that takes the problem."""
        candidates = [candidate for candidate in self.accepted() if candidate.name in names]
        found = {}
        for candidate in candidates:
            if isinstance(candidate, Planned):
                with contextlib.suppress(*REFUSALS):
                    found[candidate.name] = self.hash(candidate.kernels())
        if others := [candidate for candidate in candidates if not isinstance(candidate, Planned)]:
            launched = launched_by(self.runtime, others, lambda: self.tunables.inputs(*self.args))
            found |= {name: self.hash(kernels) for name, kernels in launched.items()}
        return found


class LocalTuner:
    """Finds and remembers the fastest candidate of one operation, for each device and key.

    Winners are stored under `name`. `seconds` bounds each tuning, compiles included. Any thread may use it.
    """

    def __init__(self, name: str, *, seconds: float = 10.0) -> None:
        if not isinstance(name, str) or not name:
            raise OptionError(f"LocalTuner: name must be a string that is not empty, got {name!r}")
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise OptionError(f"LocalTuner: seconds must be a number above 0, got {seconds!r}")
        self.name, self.seconds = name, float(seconds)
        self._answers: dict[tuple[object, ...], _Answer] = {}

    def execute(self, tunables: TunableSet, *args: Any, tune: bool | None = None) -> Any:
        """Run what `select` gives for the runtime of the tensors among `args`, and return its result."""
        runtime = shared_runtime(self.name, DeviceArray._borrow(self.name, list(leaves(args))))
        return self.select(runtime, tunables, *args, tune=tune).run(*args)

    def select(self, runtime: Runtime | str, tunables: TunableSet, *args: Any, tune: bool | None = None) -> Tunable:
        """The winner for the key of `args` if there is one and it accepts them, else the plain candidate.

        `tune=None` follows `RUDA_AUTOTUNE`. True tunes unless there is a winner already, whatever the variable
        says. False never tunes, and is otherwise like None.
        """
        if tune is not None and not isinstance(tune, bool):
            raise OptionError(f"{self.name}: tune must be True, False or None, got {tune!r}")
        if not isinstance(tunables, TunableSet):
            raise OptionError(f"{self.name}: tunables must be a TunableSet, got {tunables!r}")
        runtime, setting = get_runtime(runtime), "1" if tune else _setting()
        offered = tunables._offered(args)
        if setting == "0":
            return self._choose(offered, None, args)
        answer, question = self._answer(runtime, tunables, args), _Question(runtime, tunables, offered, args)
        tunes = setting == "1" and tune is not False and answer.entry is None and len(question.accepted()) > 1
        if tunes or answer.is_unchecked:
            with _tuning:
                if answer.entry is None and not answer.attempted:
                    if (trace := current_tracer()) is not None:
                        trace.needs_values = True  # So `jit` runs this call plainly, and records the next.
                    else:
                        self._settle(answer, question, tunes)
        entry = answer.entry
        chosen = self._choose(offered, None if entry is None else entry.winner, args)
        answer.given.add(chosen.name)
        if entry is not None and isinstance(chosen, Planned) and chosen.name in entry.sources:
            # Problems of one key may have different kernels. A later process may meet any of them first.
            hashes = entry.sources[chosen.name]
            if (present := question.hash(chosen.kernels())) not in hashes:
                hashes[:] = [*hashes, present][-_MOST_HASHES:]
                _store.save(entry)
        return chosen

    def _choose(self, offered: Sequence[Tunable], winner: str | None, args: tuple[Any, ...]) -> Tunable:
        for candidate in sorted(offered, key=lambda candidate: candidate.name != winner):
            if candidate._takes(args):
                return candidate
        names = ", ".join(candidate.name for candidate in offered) or "there are none"
        raise UnsupportedError(f"{self.name}: no candidate accepts these arguments ({names})")

    def _answer(self, runtime: Runtime, tunables: TunableSet, args: tuple[Any, ...]) -> _Answer:
        """The store is read when a key is first seen, and after that only if tuning is asked for."""
        key = _store.key_text(tunables.key(*args), self.name)
        scope = runtime.device, runtime.schedule, runtime.limits, key
        if (answer := self._answers.get(scope)) is None:
            stored = _store.load(problem := TuningProblem.on(runtime, self.name, key))
            answer = self._answers.setdefault(scope, _Answer(problem, stored, stored is not None))
        return answer

    def _settle(self, answer: _Answer, question: _Question, tunes: bool) -> None:
        """Take the stored winner if it still holds, or else, if this call `tunes`, find one."""
        if tunes and (stored := _store.load(answer.problem)) not in (None, answer.stored):
            answer.stored, answer.is_unchecked = stored, True
        was_attempted = False
        try:
            # Set first, so that a candidate that comes back with this key gets the plain one.
            answer.attempted = True
            if answer.is_unchecked:
                self._check(answer, question)
            if tunes and answer.entry is None and not answer.is_unchecked:
                answer.entry = self._measure(question, answer.problem)
                was_attempted = True
        finally:
            answer.attempted = was_attempted
        if tunes and answer.entry is not None and answer.given - {answer.entry.winner}:
            plans.clear()

    def _check(self, answer: _Answer, question: _Question) -> None:
        """Compare the stored winner's kernels with the present ones, unless it refuses this problem."""
        stored, key = answer.stored, answer.problem.key
        assert stored is not None
        if any(each.name == stored.winner and not each._takes(question.args) for each in question.offered):
            return
        present = question.sources(stored.sources)
        if stored.winner in present and all(source in stored.sources[name] for name, source in present.items()):
            log.debug("%s %s: the stored winner is %s", self.name, key, stored.winner)
            answer.entry = stored
        else:
            log.debug("%s %s: the stored winner is for other code, and is ignored", self.name, key)
        answer.is_unchecked = False

    def _measure(self, question: _Question, problem: TuningProblem) -> Entry | None:
        title, accepted = f"{self.name} {problem.key}", question.accepted()
        log.debug("%s: tuning %d candidates on %s", title, len(accepted), problem.device)
        race = Race(question.runtime, question.tunables, title, self.seconds)
        result = race.run(accepted, question.args)
        question.runtime._tunings += 1
        if result is None:
            return None
        winner, seconds = result
        if isinstance(accepted[0], Planned):
            sources = question.sources([winner])
        else:
            sources = {name: question.hash(kernels) for name, kernels in race.kernels.items()}
        entry = Entry(problem, winner, seconds, {name: [source] for name, source in sources.items()})
        log.debug("%s: tuned to %s (%s)", title, winner, entry.times())
        _store.save(entry)
        return entry
