"""Starts the ranks of a run, waits for them, and joins their records."""

import contextlib
import dataclasses
import multiprocessing
import os
import pathlib
import re
import signal
import statistics
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch.distributed import TCPStore

from gradcomp_lightning.cli.trial import rank
from gradcomp_lightning.cli.trial.plan import Plan, Record, Script

_LOG_LINES = 100
_NO_STEP = (
    "The script took no training step through a Trainer, fabric.backward() or accelerator.backward(). If it uses one, "
    "it may have resumed a run that is finished."
)


class RunError(Exception):
    """A run has failed. The message is one line, and `output` the end of what the failed rank printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message.strip().partition("\n")[0])
        self.output = output


def _context() -> Any:
    """On CPUs the ranks are forked from a server that has imported torch once. CUDA does not survive a fork."""
    os.environ.setdefault("PYTHONHASHSEED", "0")  # A vocabulary may be made from a set.
    if torch.cuda.device_count():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload([rank.__name__, "torch._dynamo"])
    return multiprocessing.get_context("forkserver")


def _joined(records: list[Record]) -> Record:
    """The ranks' mean loss and bytes, and the time of the slowest."""
    return dataclasses.replace(
        records[0],
        losses=[sum(each) / len(each) for each in zip(*(record.losses for record in records), strict=False)],
        checksums=[sum(each) for each in zip(*(record.checksums for record in records), strict=False)],
        sent_bytes=statistics.fmean(record.sent_bytes for record in records),
        busy=max(record.busy for record in records),
    )


def _failure(message: str, index: int, place: rank.Place) -> RunError:
    log = pathlib.Path(place.log(index))
    lines = log.read_text(errors="replace").split("\n")[-_LOG_LINES:] if log.exists() else []
    output = f"The end of rank {index}'s output:\n\n" + ("\n".join(lines).rstrip() or "(nothing)")
    if re.search("FileNotFound|No such file|Permission ?[Dd]enied", output):
        output += "\n\nA trial redirects or refuses the script's writes. If some must be real, see --writable."
    return RunError(message, output)


def _collect(
    processes: list[Any], pipes: list[Connection], place: rank.Place, on_step: Callable[[int], object]
) -> Record:
    def check_alive(patience: float = 0.0) -> None:
        wait([processes[pipes.index(pipe)].sentinel for pipe in waiting], patience)
        for index in map(pipes.index, waiting):
            if (code := processes[index].exitcode) is not None and not pipes[index].poll():
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise _failure(f"Rank {index} {cause}.", index, place)

    records: dict[Connection, Record] = {}
    while waiting := [pipe for pipe in pipes if pipe not in records]:
        check_alive()
        for pipe in wait(waiting, timeout=0.2):
            assert isinstance(pipe, Connection)
            message = pipe.recv()
            if isinstance(message, Record):
                records[pipe] = message
            elif isinstance(message, rank.Crash):
                check_alive(0.2)  # This rank may only have lost its connection to one that was killed.
                raise _failure(message.summary, pipes.index(pipe), place)
            elif message is None:
                raise _failure(_NO_STEP, pipes.index(pipe), place)
            elif pipe is pipes[0]:
                on_step(message)
    return _joined([records[pipe] for pipe in pipes])


def run(script: Script, spec: str, plan: Plan, scratch: str, on_step: Callable[[int], object]) -> Record:
    """Run the script with one config. No process and no file of it is left afterwards.

    Raises:
        RunError: The script has failed, or has trained nothing.
    """
    context, processes = _context(), []
    pipes = [context.Pipe(duplex=False) for _ in range(script.ranks)]
    # The ranks meet at our store, as at torchrun's. A port that we only found free might be taken before they start.
    store = TCPStore(rank.HOST, 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory(prefix="gradcomp-run-") as folder:
        place = rank.Place(folder, scratch, store.port)
        try:
            for index, (_, sender) in enumerate(pipes):
                process = context.Process(target=rank.main, args=(index, script, spec, plan, place, sender))
                process.start()
                processes.append(process)
            return _collect(processes, [receiver for receiver, _ in pipes], place, on_step)
        finally:
            for process in processes:
                process.kill()
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
            del store  # An error's traceback would keep it, and a process that is forked later crashes on freeing it.
