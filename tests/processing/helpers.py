import io
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from gradcomp_lightning.processing import GradientProcessor

SHAPES = [(5, 4), (7,), (), (3, 2, 2, 2), (1, 6), (0, 3)]
STAGES = {
    "centralization": True,
    "standardization": True,
    "smoothing": {"decay": 0.8},
    "preconditioning": {"update_frequency": 3, "max_condition_number": 4},
    "clipping": {"adaptation_rate": 0.3, "history_window": 8},
    "noise": {"decay": 0.9},
}


def gradients_at(step, shapes=SHAPES, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    return [(torch.randn(shape, generator=generator) + 0.5).to(device) for shape in shapes]


def processed(processor, gradients):
    if not isinstance(processor, GradientProcessor):
        processor = GradientProcessor(processor)
    gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
    processor.process_gradients(gradients)
    return gradients


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _rank_main(function, rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        store = dist.FileStore(f"{folder}/store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
        torch.save(function(rank), f"{folder}/{rank}")
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def on_two_ranks(function):
    """`function(rank)` from two processes that share a gloo group."""
    torch.optim.SGD([torch.zeros(1)])  # Pay for torch's lazy imports once, before the fork.
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
        ranks = [context.Process(target=_rank_main, args=(function, rank, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in ranks] == [0, 0]
        return [torch.load(f"{folder}/{rank}") for rank in range(2)]
