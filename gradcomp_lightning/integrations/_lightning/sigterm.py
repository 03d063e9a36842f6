"""Stopping all ranks at one step after a SIGTERM, with no collective that a training step waits for.

Lightning broadcasts a flag before each batch, and once more from its signal handler. We replace both.
"""

import threading
from collections import deque
from typing import Any

import torch

from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.comm.pending import Pending
from gradcomp_lightning.common import announce
from gradcomp_lightning.integrations._lightning import internals
from gradcomp_lightning.sync import CompressionSync, HybridSync

# Seconds after which a signalled rank stops without the others. Kubernetes and torchrun kill it after 30.
_PATIENCE = 15.0
_FLAGS_PER_ROUND = 4


class SigtermWatch:
    """Sends this rank's flag along with the steps' own transfers, and reads the ranks' flags a round later."""

    def __init__(self, trainer: Any, sync: CompressionSync | HybridSync) -> None:
        self._trainer = trainer
        self._sync = sync
        self._deadline: threading.Timer | None = None
        """It exists once this rank has been signalled."""
        self._flags: deque[tuple[int, Pending]] = deque()
        """Those that are on the link, each with the step at which it is read."""
        self._next_step = 0
        internals.take_over_sigterm(trainer, self._on_signal, self._before_batch)

    def _on_signal(self, signum: int, _frame: object) -> None:
        if self._deadline is None:
            self._deadline = threading.Timer(_PATIENCE, internals.note_sigterm, [self._trainer])
            self._deadline.daemon = True
            self._deadline.start()
            announce("Received SIGTERM. The ranks will stop at the same step.", world_rank())
            if (launcher := self._trainer.strategy.launcher) is not None:
                launcher.kill(signum)

    def _on_any_shard(self, flag: bool) -> bool:
        """A shard hears only the same shard of the other replicas. The rest is told inside the machine."""
        return any(self._sync.shards.all_gather_flag(flag)) if isinstance(self._sync, HybridSync) else flag

    def _before_batch(self) -> None:
        link, step, period = self._sync.link, self._sync.meter.steps, self._sync.config.local_steps
        while self._flags and self._flags[0][0] <= step:
            if self._on_any_shard(bool(self._flags.popleft()[1].result().any())):
                internals.stop_for_sigterm(self._trainer)
        if step >= self._next_step:
            flag = torch.full((1, 1), self._deadline is not None, dtype=torch.uint8, device=link.device)
            self._flags.append((step + period, Pending(link.all_gather_async(flag))))
            self._next_step = step + max(period // _FLAGS_PER_ROUND, 1)
            if link.between or not any(engine.compressed for engine in self._sync.averager.engines):
                link.flush()  # The step may send no batch over this link for the flag to join.

    def after_training(self) -> None:
        """A signal in the last steps must still end the script."""
        while self._flags:
            self._flags.popleft()[1].result()
        if self._on_any_shard(any(self._sync.link.all_gather_flag(self._deadline is not None))):
            internals.stop_for_sigterm(self._trainer)

    def remove(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            internals.note_sigterm(self._trainer)
        internals.give_back_sigterm(self._trainer)
