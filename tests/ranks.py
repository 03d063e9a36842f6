"""Real processes with a real process group. They are forked, so a launch takes milliseconds."""

import contextlib
import io
import multiprocessing
import os
import pathlib
import tempfile
import time
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from gradcomp_lightning.tuning import measure
from tests import gpu_ranks

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

FINAL_CHECKS = []
"""What a rank calls once its function has returned."""


def _rank_main(function, rank, ranks, folder, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # It remakes torch's thread pool after the fork. Autograd's threads would race to do that.
    try:
        gpus = torch.cuda.device_count()
        if gpus:
            function = gpu_ranks.unpack(function, rank)
        store = dist.FileStore(f"{folder}/store", ranks)
        backend = "cpu:gloo,cuda:nccl" if gpus >= ranks else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout))
        torch.save(function(rank), f"{folder}/{rank}")
        for check in FINAL_CHECKS:
            check()
        dist.barrier()
    except BaseException:
        pathlib.Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def _finished(function, ranks, timeout):
    """The folder with the results, and each rank's error: None if it had none."""
    torch.optim.SGD([torch.zeros(1)])  # Pay for torch's lazy imports once, before the fork.
    context = multiprocessing.get_context("fork")
    if DEVICE.type == "cuda":
        context, function = gpu_ranks.context(), gpu_ranks.pack(function)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(function, r, ranks, folder, timeout)) for r in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 3 * timeout
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        files = [pathlib.Path(folder, f"{rank}.error") for rank in range(ranks)]
        codes = [f"exit code {process.exitcode}" if process.exitcode != 0 else None for process in processes]
        yield folder, [file.read_text() if file.exists() else code for file, code in zip(files, codes, strict=True)]


def on_ranks(function, ranks=2, timeout=60):
    """What `function(rank)` returns on each rank. With GPUs, the ranks use NCCL if each has its own."""
    with _finished(function, ranks, timeout) as (folder, errors):
        assert not any(errors), "\n".join(f"rank {rank}: {error}" for rank, error in enumerate(errors))
        return [torch.load(f"{folder}/{rank}", "cpu", weights_only=False) for rank in range(ranks)]


def outcomes_on_ranks(function, ranks=2, timeout=60):
    """Each rank's traceback or exit code; None if it ended well."""
    with _finished(function, ranks, timeout) as (_, errors):
        return errors


def collectives_of(function, *args):
    """The profiler's record of the collectives that a call makes."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*args)
    events = profile.profiler.kineto_results.events()  # In torch 2.11, `profile.events()` lacks the dtypes.
    return [event for event in events if event.name().startswith(("gloo:", "nccl:"))]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def link_of(megabits, latency=0):
    """Stands in for the clock around the probe of "auto", so that no test depends on the speed of its machine."""
    return mock.patch.object(measure, "time_all_to_all", lambda nbytes, *_: latency + nbytes * 8e-6 / megabits)
