"""One cell's entries: ours, and the peers that can win it."""

import dataclasses
import statistics
from dataclasses import dataclass

from benchmarks.race.cells import Link
from benchmarks.race.lengths import Training
from benchmarks.race.timing import Timing
from benchmarks.race.tuning import Tuning
from benchmarks.run import Result
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.local_sgd.rounds import delay_of


@dataclass(frozen=True)
class Entry:
    """A contender's figures. Ratios are over the limit's."""

    spec: str
    steps: list[float]
    """For each seed."""
    steps_ratio: float
    step_ratio: float
    timing: Result
    extrapolated: bool = False

    @property
    def time_ratio(self) -> float:
        return self.steps_ratio * self.step_ratio


def with_plain_averaging(spec: str) -> str:
    config = resolve_config(spec)
    return dataclasses.replace(config, outer_flatten=False).to_spec() if config.local_steps > 1 else spec


def with_fixed_delay(spec: str) -> str:
    """So that a run trains the same over any link."""
    config = resolve_config(spec)
    if config.local_steps == 1:
        return spec
    return dataclasses.replace(config, sync_delay=delay_of(config)).to_spec()


class Contest:
    def __init__(self, training: Training, timing: Timing, link: Link) -> None:
        self.job, self.link, self._training, self._timing = training.job, link, training, timing

    def time(self, contender: str) -> Result:
        return self._timing.over(self.link, contender)

    def ours(self, contender: str, seeds: int) -> Entry:
        """What "auto" chooses in the timed run is what the search for the steps trains."""
        timing = self.time(contender)
        spec = with_fixed_delay(timing["spec"])
        return self._entry(spec, self._training.steps(spec, seeds), timing)

    def peers(self, most: int) -> list[Entry]:
        """Soonest first. At most `most` finalists are timed, by their predictions, and none that is sure to lose."""
        tuning = Tuning(self._training)
        entries: list[Entry] = []
        for spec in sorted(tuning.finalists, key=lambda spec: tuning.time(spec, self.link))[:most]:
            if not entries or tuning.time(spec, self.link) < min(entry.time_ratio for entry in entries):
                entry = self._entry(spec, tuning.steps(spec), self.time(spec))
                entries.append(dataclasses.replace(entry, extrapolated=not tuning.finalists[spec]))
        return sorted(entries, key=lambda entry: entry.time_ratio)

    def _entry(self, spec: str, steps: list[float], timing: Result) -> Entry:
        ratios = statistics.median(steps) / self.job.steps, timing["step_ms"] / self._timing.limit["step_ms"]
        return Entry(spec, steps, *ratios, timing)
