"""Checking and timing candidates until one has won."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ruda.core import OutOfMemoryError
from ruda.kernels._ir import Function
from ruda.kernels._log import log
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import use
from ruda.kernels.tune._agreement import Array, disagreement, has_nan
from ruda.kernels.tune._trial import REFUSALS, Trial, intercepting
from ruda.kernels.tune._tunables import Tunable, TunableSet

# The plain candidate keeps its place unless another takes less than this share of its time.
_BEYOND_NOISE = 0.97
# Before each round, those slower than the leader by more than its factor drop out.
_ROUNDS = (4.0, 1.5, 1.3, 1.2, 1.1, 1.1, 1.1)
# The share of the time in which candidates may be compiled. The rest is kept for the rounds.
_ADMISSION = 0.8
_SAMPLE_SECONDS = 5e-3
_MOST_CALLS = 100


@dataclass
class _Runner:
    """`seconds` is the least so far, since noise only ever adds."""

    candidate: Tunable
    calls: int
    seconds: float


class Race:
    """One tuning, whose clock starts when it is made. `title` names it in the log.

    `kernels` gets those of each candidate that is tried.
    """

    def __init__(self, runtime: Runtime, tunables: TunableSet, title: str, seconds: float) -> None:
        self._runtime, self._tunables, self._title = runtime, tunables, title
        self._began, self._seconds = monotonic(), seconds
        self.kernels: dict[str, set[Function]] = {}

    def run(self, candidates: Sequence[Tunable], args: tuple[Any, ...]) -> tuple[str, dict[str, float]] | None:
        """The winner and each timed candidate's seconds, or None if there was nothing to go by."""
        # If a candidate of another race started this one, that race's poison would be in our timings.
        with use(self._runtime), intercepting(self._runtime):
            try:
                trial = Trial(self._runtime, self._title, lambda: self._tunables.inputs(*args))
            except OutOfMemoryError as error:
                log.warning("%s: not tuned, for want of room for the trial inputs: %s", self._title, error)
                return None
            runners = self._admit(trial, candidates)
            self._compete(trial, runners)
        if not runners:
            return None
        plain, fastest = runners[0], min(runners, key=lambda runner: runner.seconds)
        winner = fastest if fastest.seconds < _BEYOND_NOISE * plain.seconds else plain
        return winner.candidate.name, {runner.candidate.name: runner.seconds for runner in runners}

    def _has_spent(self, share: float) -> bool:
        return monotonic() - self._began >= share * self._seconds

    def _admit(self, trial: Trial, candidates: Sequence[Tunable]) -> list[_Runner]:
        """Those that agree with the first that runs, each timed once."""
        runners: list[_Runner] = []
        reference: list[Array] = []
        for number, candidate in enumerate(candidates):
            if number and self._has_spent(_ADMISSION):
                log.debug("%s: no time to try %s", self._title, ", ".join(left.name for left in candidates[number:]))
                break
            try:
                outputs = trial.outputs(candidate, self.kernels.setdefault(candidate.name, set()))
                if not runners:
                    reference = outputs
                    if not reference or has_nan(reference):
                        flaw = "NaN or unwritten elements in its output" if reference else "no output"
                        log.warning("%s: not tuned, because %s has %s", self._title, candidate.name, flaw)
                        break
                elif fault := disagreement(outputs, reference, self._tunables.tolerance):
                    plain = runners[0].candidate.name
                    log.warning("%s: %s disagrees with %s: %s", self._title, candidate.name, plain, fault)
                    continue
                once = trial.seconds(candidate, 1)
                calls = int(_SAMPLE_SECONDS / max(once, _SAMPLE_SECONDS / _MOST_CALLS))
                runners.append(
                    _Runner(candidate, max(calls, 1), trial.seconds(candidate, calls) if calls > 1 else once)
                )
            except REFUSALS as error:
                log.debug("%s: %s is passed over: %s", self._title, candidate.name, error)
        return runners

    def _compete(self, trial: Trial, runners: list[_Runner]) -> None:
        """Time them in turns, so that a busy spell slows all alike. One that fails leaves `runners`."""
        field = list(runners)
        for number, factor in enumerate(_ROUNDS):
            best = min((runner.seconds for runner in field), default=0.0)
            field = [runner for runner in field if runner.seconds <= factor * best]
            # One round is run even if a compile overran, since the first timings were taken far apart.
            if len(field) < 2 or (number and self._has_spent(1)):
                return
            for runner in field[:: 1 if number % 2 else -1]:
                try:
                    runner.seconds = min(runner.seconds, trial.seconds(runner.candidate, runner.calls))
                except REFUSALS as error:
                    log.debug("%s: %s is passed over: %s", self._title, runner.candidate.name, error)
                    field.remove(runner)
                    runners.remove(runner)
