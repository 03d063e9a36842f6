"""A recipe as a stock Accelerate script, which does not mention us: `python -m benchmarks.recipes.script NAME`."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.race import recipes as race_recipes
from benchmarks.recipes import RECIPES

BY_NAME = {f"recipe:{name}": recipe for name, recipe in RECIPES.items()}
BY_NAME |= {f"race:{name}": recipe for name, recipe in race_recipes.RECIPES.items()}


class _ThroughAccelerator:
    """A model whose losses go backward through the accelerator, as a recipe's own step cannot have them do."""

    def __init__(self, model: torch.nn.Module, accelerator: Accelerator) -> None:
        self._model, self._accelerator = model, accelerator

    def __call__(self, *inputs: Any) -> SimpleNamespace:
        loss = self._model(*inputs)
        return SimpleNamespace(backward=lambda: self._accelerator.backward(loss))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def main(name: str) -> None:
    recipe = BY_NAME[name]
    workload = recipe.workload()
    ddp = DistributedDataParallelKwargs(find_unused_parameters=workload.find_unused_parameters)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[ddp])
    torch.manual_seed(0)
    model = workload.model()
    torch.manual_seed(accelerator.process_index)
    optimizers = workload.optimizers(model, recipe.lr)
    schedules = [LambdaLR(each, lambda step: workload.schedule(step, workload.steps)) for each in optimizers]
    model, *optimizers = accelerator.prepare(model, *optimizers)
    batches = workload.batches(workload.batch, 0, accelerator.process_index, accelerator.num_processes)
    for _ in range(workload.steps):
        workload.step(_ThroughAccelerator(model, accelerator), next(batches), optimizers)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.zero_grad()
            schedule.step()


if __name__ == "__main__":
    main(sys.argv[1])
