"""The tensors of a rank's saved state that the other replicas have too, so that they can be stored once.

Equal ones are told by a digest of their content. So if they differ after all, that costs space and loses nothing.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.torch_compat import tree_leaves

# These are small beside a residual: low rank's first guess, and the entries and rows that no rank moves.
_ALWAYS_SHARED = ("q", "mask", "live_rows")


def note_shared_kinds(state: State, averager: Averager) -> None:
    """Add to an averager's saved state which further kinds of tensors are shared."""
    kinds = {kind for engine in averager.engines for group in engine.compressed for kind in group.codec.shared_state}
    if kinds := kinds | (averager.shared_kinds if isinstance(averager, LocalSGD) else set()):
        state["shared_kinds"] = sorted(kinds)


def split_shared(state: Mapping[str, Any], kinds: Collection[str] = ()) -> tuple[State, State]:
    """Return a state, which may hold several syncs', without its shared tensors, and those in the same structure."""
    if "tensors" in state:
        kinds = {*_ALWAYS_SHARED, *state.get("shared_kinds", ())}
    own: State = {}
    shared: State = {}
    for key, value in state.items():
        if isinstance(value, Tensor) and key in kinds:
            shared[key] = value
            continue
        own[key] = value
        if isinstance(value, Mapping) and key != "own":
            rest, inner = split_shared(value, kinds)
            if inner:
                own[key], shared[key] = rest, inner
    return own, shared


def join_shared(own: Mapping[str, Any], shared: Mapping[str, Any]) -> State:
    """The inverse of `split_shared`."""
    inner = {key: join_shared(own[key], value) for key, value in shared.items() if isinstance(value, Mapping)}
    return {**own, **shared, **inner}


def nbytes_of(state: Mapping[str, Any]) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))


def digest_of(shared: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for key, value in shared.items():
        if isinstance(value, Mapping):
            digest.update(f"{key!r} {digest_of(value)}".encode())
        else:
            digest.update(f"{key!r} {value.dtype} {value.shape}".encode())
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]


def sharing_memory(states: Sequence[State]) -> list[State]:
    """Return equal states whose shared tensors are the same objects, which `torch.save` writes once."""
    first: dict[str, State] = {}
    return [join_shared(own, first.setdefault(digest_of(shared), shared)) for own, shared in map(split_shared, states)]
