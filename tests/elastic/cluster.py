"""A coordinator and machines as real processes, which a test can kill, freeze and start late."""

import contextlib
import faulthandler
import importlib
import logging
import multiprocessing
import os
import signal
import time
import traceback

import pytest
import torch

from gradcomp_lightning import machine_seed, register_compression
from gradcomp_lightning.comm.elastic.coordinator import Coordinator
from tests.launch import free_port
from tests.models import loss_at, mlp, weights_of

pytest.importorskip("opentelemetry.sdk")
os.environ["RUST_LOG"] = "error"
pytest.importorskip("torchft")
TIMEOUT = 2
_FORK = multiprocessing.get_context("fork")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


class Process:
    """`function(self)` in a process group of its own. It can publish `step`, and its result is kept."""

    def __init__(self, function, path):
        self._step, self._path = _FORK.RawValue("i", 0), path
        self._process = _FORK.Process(target=self._main, args=(function,))
        self._process.start()

    def _main(self, function):
        os.setpgid(0, 0)
        machine_seed.cache_clear()
        faulthandler.register(signal.SIGUSR1, os.open(f"{self._path}.stack", os.O_CREAT | os.O_WRONLY))
        logging.getLogger("gradcomp_lightning").addHandler(logging.FileHandler(f"{self._path}.log"))
        try:
            torch.save(function(self), self._path)
        except BaseException:
            self._path.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(0)

    step = property(lambda self: self._step.value, lambda self, value: setattr(self._step, "value", value))

    @property
    def log(self):
        return self._path.with_suffix(".log").read_text() if self._path.with_suffix(".log").exists() else ""

    def reach(self, step):
        until(lambda: self.step >= step or not self._process.is_alive())
        assert self.step >= step, self.error()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def error(self):
        self._process.join(120)
        assert not self._process.is_alive(), f"it hangs at step {self.step}: {self.log}"
        return self._path.with_suffix(".error").read_text() if self._path.with_suffix(".error").exists() else None

    def result(self):
        assert self.error() is None, self.error() + self.log
        return torch.load(self._path, "cpu", weights_only=False)


class Cluster:
    def __init__(self, folder):
        self.address = f"127.0.0.1:{free_port()}"
        self.spec = f"slow-link:coordinator={self.address}"
        self._folder, self._processes = folder, []
        self._go_on = _FORK.RawValue("b", True)
        torch.optim.SGD([torch.zeros(1)])  # Pay for the lazy imports once, before the fork.
        importlib.import_module("torchft.coordination")

    def start(self, function):
        self._processes.append(Process(function, self._folder / f"process-{len(self._processes)}"))
        return self._processes[-1]

    def coordinator(self, min_machines=1, timeout=TIMEOUT):
        def serve(_):
            coordinator = Coordinator(
                self.address, min_machines, timeout, logging.getLogger("gradcomp_lightning").warning
            )
            while True:
                time.sleep(0.2)
                coordinator.check()

        return self.start(serve)

    @property
    def goes_on(self):
        return bool(self._go_on.value)

    def end(self):
        """Have the loops of `machine` end, so that no test depends on how many steps fit into its events."""
        self._go_on.value = False

    def machine(self, data, *, seed=0, seconds=0.01, spec=None, model=mlp, state=None, each_step=None):
        """A plain loop with Adam and a schedule. `data` selects its batches."""

        def train(process):
            module = model(seed)
            optimizer = torch.optim.Adam(module.parameters(), 2e-3)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
            sync = register_compression(module, spec or self.spec, optimizer)
            if state:
                module.load_state_dict(state["model"])
                sync.load_state_dict(state["sync"])
            losses = []
            for step in sync.steps_until(10**9):
                optimizer.zero_grad()
                loss = loss_at(module, len(losses), data)
                loss.backward()
                optimizer.step()
                scheduler.step()
                losses.append(loss.item())
                process.step = sync.steps
                if each_step:
                    each_step(step, module, sync)
                time.sleep(seconds)
                if not self.goes_on:
                    break
            before = {"model": {k: v.clone() for k, v in module.state_dict().items()}, "sync": sync.state_dict()}
            sync.synchronize()
            return {
                "weights": weights_of(module),
                "buffers": list(module.buffers()),
                "losses": losses,
                "steps": sync.steps,
                "schedule": (scheduler.last_epoch, scheduler.get_last_lr()[0], optimizer.param_groups[0]["lr"]),
                "adam_steps": int(next(iter(optimizer.state.values()))["step"]),
                "machines": sync.machines,
                "is_main": sync.is_main_machine,
                "before": before,
            }

        return self.start(train)

    def close(self):
        for process in self._processes:  # What a process that hangs was doing stays in the test's folder.
            process.signal(signal.SIGUSR1)
        time.sleep(0.05)
        for process in self._processes:
            process.kill()
