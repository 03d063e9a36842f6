"""State in host memory goes through the device tile by tile, and gives what whole tensors give."""

import pytest
import torch

from gradcomp_lightning.local_sgd.offload import HostStore, Store
from tests.ranks import DEVICE, assert_identical

STORES = {"device": lambda: Store(DEVICE), "host": lambda: HostStore(DEVICE, 0)}


@pytest.mark.parametrize("kind", STORES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 301), (1100, 2049)])
def test_a_chain_of_passes_equals_the_same_on_whole_tensors(kind, shape):
    store, generator = STORES[kind](), torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).to(DEVICE) for _ in range(2))
    b = b.bfloat16()
    stored_a, stored_b = store.copy_of(a), store.keep(b.clone())
    assert store.is_offloaded(stored_a) == store.is_offloaded(stored_b) == (kind == "host" and a.numel() > 1000)
    total, stored_total = (torch.zeros(shape[::-1], device=DEVICE).t() for _ in range(2))
    for _ in range(4):
        out = store.empty(shape, torch.float32)
        for b_tile, nothing, a_tile, out_tile in store.tiles([stored_b, None], [stored_a], [out]):
            assert nothing is None
            torch.mul(a_tile.add_(b_tile), 3, out=out_tile)
        for out_tile, total_tile in store.tiles([out], [stored_total]):
            total_tile.add_(out_tile)
        total.add_(a.add_(b) * 3)

    assert_identical([store.fetch(stored_a), stored_total], [a, total])
    store.wait()
    assert_identical(stored_a.cpu(), a.cpu())
