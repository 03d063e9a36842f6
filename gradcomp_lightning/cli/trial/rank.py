"""One rank of one run: the user's script, in a process that is set up as `torchrun` would, and then hooked."""

import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import wrapt
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning.cli.runner import run_as_main
from gradcomp_lightning.cli.trial.guard import guard
from gradcomp_lightning.cli.trial.huggingface import hook_huggingface
from gradcomp_lightning.cli.trial.lightning import hook_lightning
from gradcomp_lightning.cli.trial.plan import Plan, Script
from gradcomp_lightning.cli.trial.recorder import Recorder
from gradcomp_lightning.cli.trial.services import wrap_on_import
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.integrations.run import CompressedRun
from gradcomp_lightning.spec import describe
from gradcomp_lightning.sync import CompressionSync, ElasticSync, HybridSync

HOST = "127.0.0.1"
# A rank that is done stays, since the others may still be receiving from it. If they want more, its end tells them.
_LINGER_SECONDS = 120


class Crash(NamedTuple):
    """What a rank sends in place of its record if the script has failed. The traceback is in its log."""

    summary: str


class Place(NamedTuple):
    """Where a run takes place."""

    folder: str
    """For this run's logs and copies of files."""
    temporary: str
    """The script's temporary folder. It serves all runs, so that they share compiled kernels."""
    port: int

    def log(self, rank: int) -> str:
        return os.path.join(self.folder, f"rank-{rank}.log")


def _die_with_parent(patience: float | None = None) -> NoReturn:
    """End this rank and its workers, with none of the script's handlers, when the parent or `patience` ends."""
    if parent := multiprocessing.parent_process():
        parent.join(patience)
    os.killpg(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")


def _set_up_process(rank: int, ranks: int, place: Place) -> None:
    os.setsid()  # The parent ends the whole group, with any dataloader's workers.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)
    sys.stdout = sys.stderr = open(place.log(rank), "a", buffering=1, errors="replace")  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)

    gpus = torch.cuda.device_count()
    variables = {"RANK": rank, "LOCAL_RANK": rank % (gpus or ranks), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables |= {"GROUP_RANK": 0, "NODE_RANK": 0, "MASTER_PORT": place.port, "GRADCOMP_TRIAL": 1}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR=HOST, TORCHELASTIC_RUN_ID="trial", TORCHELASTIC_USE_AGENT_STORE="True")
    if not gpus:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    tempfile.tempdir = os.environ["TMPDIR"] = place.temporary
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1").split(",")[0]))

    def init_process_group(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        if torch.cuda.device_count() < ranks:  # NCCL refuses two ranks on one GPU.
            args, kwargs = (), {key: kwargs[key] for key in kwargs.keys() & {"timeout"}} | {"backend": "gloo"}
        original(*args, **kwargs)

    wrap_on_import("torch.distributed", "init_process_group", init_process_group)
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # For a script that sets none.
        seed(rank)


def _hook_models(recorder: Recorder) -> None:
    """Tell the recorder of each. Where a script that mentions us gives a config, put the run's in its place."""

    def with_our_config(original: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        given = args[0] if args else kwargs.pop("config", None)
        if given is not None and given is not recorder.config:
            recorder.own_spec = describe(resolve_config(given))
        original(recorder.config, *args[1:], **kwargs)

    def add_model(original: Callable[..., None], ddp: DistributedDataParallel, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        recorder.add_model(ddp)

    def add_sync(original: Callable[..., None], sync: CompressionSync, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        recorder.add_sync(args[0] if args else kwargs["ddp"], sync)

    def refuse(*_: object) -> None:
        raise ValueError("gradcomp try runs DDP, and not FSDP2 or an elastic run of a plain training loop.")

    wrap_on_import("gradcomp_lightning.integrations._lightning.strategy", "DDPStrategyMixin.__init__", with_our_config)
    wrappers: dict[type, Callable[..., None]] = {DistributedDataParallel: add_model, CompressionSync: add_sync}
    wrappers.update({CompressedRun: with_our_config, ElasticSync: refuse, HybridSync: refuse})
    for kind, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(kind, "__init__", wrapper)


def _print_from_script(error: BaseException) -> None:
    """Print the traceback as Python would have, without the frames that started the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_name != "<module>":
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames or error.__traceback__)


def main(rank: int, script: Script, spec: str, plan: Plan, place: Place, parent: Connection) -> NoReturn:
    """Send `parent` the number of each step, and then a `Record`, a `Crash`, or None if nothing was trained."""

    def finish(result: object) -> NoReturn:
        sys.stdout.flush()
        parent.send(result)
        _die_with_parent(_LINGER_SECONDS)

    try:
        _set_up_process(rank, script.ranks, place)
        guard(place.folder, [place.temporary, *script.writable])
        sys.path.insert(0, os.getcwd())  # `run_as_main` replaces it with a script's own folder.
        for name in script.imports:
            importlib.import_module(name)
        recorder = Recorder(plan, resolve_config(spec), parent.send, finish)
        _hook_models(recorder)
        hook_lightning(recorder, place.folder)
        hook_huggingface(recorder)
        sys.argv = list(script.argv)
        try:
            run_as_main(script.argv[0], script.is_module)
        except SystemExit as exit:
            if exit.code:
                raise
        recorder.end()
    except SystemExit as exit:
        summary = f"The script exited with status {exit.code}." if isinstance(exit.code, int) else str(exit.code)
        print(summary)
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}"
        _print_from_script(error)
    finish(Crash(summary))
