"""Which candidate a call gets: the plain one, a stored winner, or one that is found now."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ruda.core import OptionError, UnsupportedError
from ruda.kernels._log import log
from ruda.kernels._runtime.array import DeviceArray, shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels.dsl._structs import leaves
from ruda.kernels.plan import plans
from ruda.kernels.tune import _store
from ruda.kernels.tune._race import Race
from ruda.kernels.tune._source import code_hash, library_hash
from ruda.kernels.tune._store import Entry, Problem
from ruda.kernels.tune._tunables import Tunable, TunableSet

# Two tunings at once would time each other. It is re-entrant because a candidate may call a tuned operator.
_tuning = threading.RLock()


def _setting() -> str:
    setting = os.environ.get("RUDA_AUTOTUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise OptionError(
            f"RUDA_AUTOTUNE must be 1 (tune), 0 (never use tuning) or unset (use stored winners), got {setting!r}"
        )
    return setting


@dataclass
class _Answer:
    """What this process holds to for one key. `given` has the names that callers got, and may have kept."""

    problem: Problem
    winner: str | None = None
    attempted: bool = False
    given: set[str] = field(default_factory=set)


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
        answer = self._answer(runtime, tunables, args)
        if setting == "1" and tune is not False and answer.winner is None:
            accepted = [candidate for candidate in offered if candidate._takes(args)]
            if len(accepted) > 1:
                with _tuning:
                    if answer.winner is None and not answer.attempted:
                        self._tune(runtime, tunables, accepted, args, answer)
        chosen = self._choose(offered, answer.winner, args)
        answer.given.add(chosen.name)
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
        place = runtime.device, runtime.schedule, runtime.limits, key
        if (answer := self._answers.get(place)) is None:
            problem = Problem.on(runtime, self.name, key)
            answer = self._answers.setdefault(place, _Answer(problem, self._stored(problem, tunables)))
        return answer

    def _stored(self, problem: Problem, tunables: TunableSet) -> str | None:
        entry = _store.load(problem)
        if entry is None:
            return None
        if entry.library != library_hash() or entry.code != code_hash(tunables):
            log.debug("%s %s: the stored winner is for other code, and is ignored", self.name, problem.key)
            return None
        log.debug("%s %s: the stored winner is %s", self.name, problem.key, entry.winner)
        return entry.winner

    def _tune(
        self, runtime: Runtime, tunables: TunableSet, accepted: list[Tunable], args: tuple[Any, ...], answer: _Answer
    ) -> None:
        winner = self._stored(answer.problem, tunables)
        if winner is None:
            # Set first, so that a candidate that comes back with this key gets the plain one.
            answer.attempted = True
            try:
                winner = self._measure(runtime, tunables, accepted, args, answer.problem)
            except BaseException:
                answer.attempted = False
                raise
        answer.winner = winner
        if winner is not None and answer.given - {winner}:
            plans.clear()

    def _measure(
        self, runtime: Runtime, tunables: TunableSet, accepted: list[Tunable], args: tuple[Any, ...], problem: Problem
    ) -> str | None:
        title, code = f"{self.name} {problem.key}", code_hash(tunables)
        log.debug("%s: tuning %d candidates on %s", title, len(accepted), problem.device)
        result = Race(runtime, tunables, title, self.seconds).run(accepted, args)
        runtime._tunings += 1
        if result is None:
            return None
        entry = Entry(problem, library_hash(), code, *result)
        log.debug("%s: tuned to %s (%s)", title, entry.winner, entry.times())
        _store.save(entry)
        return entry.winner
