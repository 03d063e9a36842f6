"""With `find_unused_parameters=True`, DDP all-reduces a map of the used parameters after each pass, and waits for it.

We can mostly spare it that round trip. Under local steps only this rank's map matters, and every-step compression has
already gathered the others' with its status.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning.sync.ddp import internals


class _Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class UsedMapGroup(dist.ProcessGroup):
    """The process group of DDP's reducer. It passes the map on to the real one, unless it was told the answer.

    Args:
        ddp: The model.
        names: Those of the parameters in the map, in order.
    """

    def __init__(self, ddp: DistributedDataParallel, names: Iterable[str]) -> None:
        super().__init__(ddp.process_group.rank(), ddp.process_group.size())
        self._real = ddp.process_group
        self._places = {name: place for place, name in enumerate(names)}
        self._unused: Mapping[str, Tensor] | None = None
        self._done = _Done()
        self._installed = False

    def install(self, ddp: DistributedDataParallel) -> None:
        """Call it outside a backward pass, during which the reducer is locked."""
        if not self._installed and internals.reduces_used_map(ddp):
            internals.set_reducer_group(ddp, self)
            self._installed = True

    def remove(self, ddp: DistributedDataParallel) -> None:
        if self._installed:
            internals.set_reducer_group(ddp, ddp.process_group)
            self._installed = False

    def answer(self, unused_everywhere: Mapping[str, Tensor]) -> None:
        """Have this pass's map stay on the rank. All ranks must do so in the same passes.

        Args:
            unused_everywhere: For parameters that this rank did not use, whether no rank did. Others stay as they are.
        """
        self._unused = unused_everywhere

    def allreduce(self, tensors: list[Tensor], *options: Any) -> dist.Work:  # type: ignore[override]
        unused, self._unused = self._unused, None
        if unused is None:
            return self._real.allreduce(tensors, *options)
        if unused:
            (used,) = tensors
            used[[self._places[name] for name in unused]] = (~torch.stack(list(unused.values()))).to(used)
        return self._done
