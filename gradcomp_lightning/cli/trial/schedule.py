"""Which runs a trial makes, and in which order."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence

from tqdm import tqdm

from gradcomp_lightning.cli.trial.plan import Plan, Record, Script
from gradcomp_lightning.cli.trial.recorder import block_length
from gradcomp_lightning.cli.trial.runs import RunError, run
from gradcomp_lightning.cli.trial.verdict import SHORTER, Network, Runs
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.spec import describe
from gradcomp_lightning.tuning.cost_model import best_overlap, estimate_cost

PRESETS = ("default", "fast-link", "slow-link", "very-slow-link")
FEWEST_STEPS = 20
_UNCOMPRESSED_RUNS = 3
_DENSE, _ROUNDED = "none", "quantization:bits=16"


def check_spec(spec: str) -> None:
    """Raise ValueError unless a trial can run this config."""
    config = resolve_config(spec)
    if config.auto:
        raise ValueError("'auto' would choose for this machine's own link. Leave out --configs to try the presets.")
    if config.coordinator is not None:
        raise ValueError(f"A trial does not join an elastic run. Leave the coordinator out of {spec!r}.")


def with_delay(spec: str, dense: Record, network: Network) -> str:
    """Pin the delay that local steps need on the user's link. It bears on the loss, and here it would not grow."""
    config = resolve_config(spec)
    if config.local_steps == 1 or config.sync_delay is not None:
        return spec
    delay = best_overlap(network.job(dense), estimate_cost(config, dense.parameters, network.ranks))
    return describe(dataclasses.replace(config, sync_delay=delay))


def _own_specs(dense: Record) -> list[str]:
    """The script's own config, unless that is a preset, or one that cannot be tried from here."""
    if dense.own_spec is None:
        return []
    config = resolve_config(dense.own_spec)
    is_known = config in map(resolve_config, (*PRESETS, _DENSE))
    return [] if is_known or config.auto or config.coordinator is not None else [dense.own_spec]


class _Trial:
    def __init__(self, script: Script, scratch: str, bar: tqdm, runs: int) -> None:
        self._script, self._scratch, self._bar, self._runs = script, scratch, bar, runs

    def run(self, title: str, spec: str, plan: Plan) -> Record:
        bar, before = self._bar, self._bar.n
        bar.set_description(title)
        try:
            return run(self._script, spec, plan, self._scratch, lambda step: bar.update(before + step - bar.n))
        finally:
            bar.update(before + plan.length - bar.n)

    def run_or_fail(self, title: str, spec: str, plan: Plan) -> Record | str:
        config = resolve_config(spec)
        if (needed := config.warmup_steps + 3 * block_length(config)) > plan.steps:
            return f"It needs at least {needed} steps."
        try:
            return self.run(title, spec, plan)
        except RunError as error:
            return str(error)

    def run_dense(self, plan: Plan) -> tuple[Plan, Record]:
        """A script that ends before the plan does is run again, with a plan that fits."""
        self._bar.reset(self._runs * plan.length)
        dense = self.run("plain DDP", _DENSE, plan)
        if len(dense.losses) < plan.length:
            plan = Plan.within(len(dense.losses))
            if plan.steps < FEWEST_STEPS:
                fewest = Plan.training_for(FEWEST_STEPS).length
                raise RunError(f"The script ends after {len(dense.losses)} steps, and a trial needs {fewest}.")
            return self.run_dense(plan)
        if not all(map(math.isfinite, dense.losses[-plan.scored :])):
            raise RunError("The script's loss is not finite even without compression.")
        return plan, dense


def run_trial(script: Script, specs: Sequence[str] | None, steps: int, network: Network) -> Runs:
    """Run the script uncompressed, and with each of `specs`. None stands for the presets and the script's own.

    Raises:
        RunError: The uncompressed run has failed.
    """
    with tempfile.TemporaryDirectory(prefix="gradcomp-") as scratch, tqdm(unit="step", leave=False) as bar:
        trial = _Trial(script, scratch, bar, _UNCOMPRESSED_RUNS + len(specs or PRESETS))
        plan, dense = trial.run_dense(Plan.training_for(steps))
        specs = specs or [*PRESETS, *_own_specs(dense)]
        specs = list(dict.fromkeys(with_delay(spec, dense, network) for spec in specs))
        bar.total = (_UNCOMPRESSED_RUNS + len(specs)) * plan.length
        rounded = trial.run_or_fail("the noise", _ROUNDED, plan)
        shorter = trial.run_or_fail("fewer steps", _DENSE, dataclasses.replace(plan, steps=round(SHORTER * plan.steps)))
        return Runs(plan, dense, rounded, shorter, {spec: trial.run_or_fail(spec, spec, plan) for spec in specs})
