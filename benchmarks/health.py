"""Whether `compression/health` tells runs that lose over 5% from those that lose under 2%. See docs/health.md.

python -m benchmarks.health --journal runs/health.jsonl
python -m benchmarks.health slow-link slow-link:local_steps=48 --recipes moe --ranks 8
python -m benchmarks.health --cost
"""

import argparse
import contextlib
import itertools
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.run import Launcher
from benchmarks.suite import DENSE, Suite, gap, mean, table
from examples import gpt
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.tuning.health import WARN_ABOVE, WINDOW, EveryStepHealth, LocalStepsHealth

PRESETS = ["default", *(f"{name}-link:sync_delay=1" for name in ("fast", "slow", "very-slow"))]
DILOCO = "none:local_steps=32,outer_lr=0.7,outer_momentum=0.9,outer_flatten=false,sync_delay=1"
LOW_RANK = "powersgd:rank=2,bits=4"
OTHERS = [
    "ternary",
    "layerwise",
    "topk:k=0.005",
    "randomk:k=0.04",
    LOW_RANK,
    DILOCO,
    "topk:k=0.004,local_steps=6,sync_delay=1",
    "powersgd:rank=4,local_steps=6,sync_delay=1",
    "slow-link:local_steps=24,sync_delay=2",
    "slow-link:outer_lr=4,sync_delay=1",
]


class Cases(NamedTuple):
    recipes: list[str]
    configs: list[str]
    ranks: int = 2
    seed: int = 2


# These runs judge the signal, so tune it on other seeds.
CASES = [
    Cases(["moe", "conv-lm", "multitask", "embeddings", "probe", "convnet", "vit"], PRESETS + OTHERS),
    Cases(["moe", "conv-lm", "vit"], [*PRESETS[1:3], "slow-link:local_steps=16,sync_delay=2"], ranks=8),
    Cases(["gpt-adamw", "gpt-muon"], [*PRESETS, LOW_RANK, DILOCO], seed=0),
]
HARMLESS, HARMFUL = 0.02, 0.05


def verdict(runs: list[tuple[float, float]], limit: float) -> str:
    """From each run's gap and its highest health."""
    harmful = [health > limit for worse, health in runs if worse > HARMFUL]
    harmless = [health > limit for worse, health in runs if worse < HARMLESS]
    return (
        f"it passed {limit:g} in {sum(harmful)} of {len(harmful)} runs that lost over {HARMFUL:.0%}, and in "
        f"{sum(harmless)} of {len(harmless)} that lost under {HARMLESS:.0%}."
    )


def cost(config: str, depth: int) -> tuple[float, float]:
    """The CPU milliseconds of a step that go into the signal, and those of the whole step. One rank trains the GPT."""
    spent = 0.0

    def timed(function: Callable[..., object]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            nonlocal spent
            began = time.thread_time()
            function(*args)
            spent += time.thread_time() - began

        return call

    model = gpt.GPT(depth=depth)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    ddp = contenders.set_up(config, model, optimizer).model
    calls = [(EveryStepHealth, name) for name in ("begin", "see_own", "see_means")]
    calls.append((LocalStepsHealth, "after_pass"))
    preparing = LocalStepsHealth.preparing_update

    @contextlib.contextmanager
    def timed_preparing(*args: Any) -> Iterator[None]:
        block = preparing(*args)
        timed(block.__enter__)()
        yield
        timed(block.__exit__)(None, None, None)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(LocalStepsHealth, "preparing_update", timed_preparing))
        for owner, name in calls:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        for step in range(WINDOW + 2):
            if step == 2:
                spent, began = 0.0, time.thread_time()
            optimizer.zero_grad()
            ddp(torch.randint(256, (2, gpt.CONTEXT + 1))).backward()
            optimizer.step()
    return 1e3 * spent / WINDOW, 1e3 * (time.thread_time() - began) / WINDOW


def cost_table(configs: list[str]) -> str:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = [
        [f"`{config}`", str(depth), *(f"{ms:.2f}" for ms in cost(config, depth))]
        for config in configs
        for depth in (2, 7)
    ]
    return table(["Config", "Layers", "The signal, ms", "The step, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: good and bad ones, on fixed recipes")
    parser.add_argument("--recipes", nargs="+", default=CASES[0].recipes, help="for CONFIG; each needs over 97 steps")
    parser.add_argument("--ranks", type=int, default=2, help="for CONFIG")
    parser.add_argument("--seed", type=int, default=0, help="for CONFIG")
    parser.add_argument("--journal", type=pathlib.Path, help="keep results in this file, and reuse those it has")
    parser.add_argument("--cost", action="store_true", help="only time the signal inside a training step")
    options = parser.parse_args()
    if options.cost:
        print(cost_table(options.configs or ["default", "slow-link"]))
        return
    chosen = [Cases(options.recipes, options.configs, options.ranks, options.seed)] if options.configs else CASES
    rows, runs = [], {}
    with Launcher(options.journal) as launcher:
        for cases in chosen:
            suite = Suite(launcher, cases.recipes, cases.ranks, [cases.seed])
            for recipe, config in itertools.product(cases.recipes, cases.configs):
                kind = "Local steps" if resolve_config(config).local_steps > 1 else "Every-step compression"
                ours = suite.results(config, recipe)
                worse, health = gap(ours, suite.results(DENSE, recipe)), mean(ours, "health")
                runs.setdefault(kind, []).append((worse, health))
                rows.append((worse, [recipe, str(cases.ranks), f"`{config}`", f"{worse:+.1%}", f"{health:.2f}"]))
    print(table(["Recipe", "Ranks", "Config", "Gap", "Highest health"], [row for _, row in sorted(rows)]))
    for kind, results in runs.items():
        for limit in (1, WARN_ABOVE):
            print(f"\n{kind}: {verdict(results, limit)}")


if __name__ == "__main__":
    main()
