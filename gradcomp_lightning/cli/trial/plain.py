"""Plain DDP, with its steps, bytes and waits counted as a sync counts them."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning.comm.link import Link


class PlainDDP:
    """Its hook makes DDP's own all-reduce. The config "none" would add our bookkeeping to the time to beat."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.link = Link(ddp.process_group, next(ddp.parameters()).device)
        self.meter = self.link.meter
        self._means: list[torch.futures.Future[torch.Tensor]] = []
        ddp.register_comm_hook(None, self._reduce)

    def _reduce(self, state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self._means.append(mean := self.link.mean_future(bucket.buffer()))
        if bucket.is_last():
            with self.meter.waiting.running(self.link.device):
                while self._means:
                    self._means.pop().wait()
            self.meter.steps += 1
            self.meter.dense_bytes = self.meter.sent_bytes
        return mean
