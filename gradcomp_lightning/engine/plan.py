"""Turns a list of tensors into groups with new state, which the ranks of a machine divide among them if they can."""

import functools
import math
from collections.abc import Sequence

import torch

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.divided import GatheredGroup, OwnedGroup
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.engine.group import CompressedGroup, Group, Recipe, TensorInfo, context_for, plan_groups
from gradcomp_lightning.engine.owners import Owners, gains_from_gathering, pieces_of, shard_shapes


def make_groups(
    infos: Sequence[TensorInfo], config: CompressionConfig, device: torch.device, exchange: Exchange, max_decay: float
) -> list[Group]:
    """The arguments are those of `Engine`."""
    machine, ranks = exchange.machine, exchange.machine.size if exchange.machine else 1
    methods = {info.name: config.method_for(info.name, info.need) for info in infos}
    fair_share = sum(math.prod(info.whole or info.shape) for info in infos) / ranks
    gathered = {
        info.name
        for info in infos
        if exchange.holds_shards and gains_from_gathering(info, methods[info.name], ranks, fair_share)
    }
    route = functools.cache(lambda method, shape, dtype: method.for_tensor(shape, dtype))
    routes = {}
    for info in infos:
        # Shards that exchange tensors must plan alike, so all go by the shortest.
        shard = shard_shapes(info, ranks)[-1] if gathered else info.shape
        routes[info.name] = route(methods[info.name], info.whole if info.name in gathered else shard, info.dtype)
    shards = ranks if exchange.holds_shards else 1
    wholes = [info._replace(shape=info.whole or info.shape) for info in infos]

    by_name = {info.name: info for info in infos}
    owners = Owners(ranks, context_for(infos[0].name, config.seed).seed if infos else 0)
    groups: list[Group] = []
    for method, plan in plan_groups(wholes, routes, device, exchange.world_size, shards, apart=gathered):
        members, first = [by_name[info.name] for info in plan], plan[0]
        if method is None:
            group = Group(members)
        else:
            decay = config.decay_for(method, first.need, max_decay)
            context = context_for(first.name, config.seed, device)
            recipe = Recipe(method, context, decay, config.residual_type)
            if machine and (first.name in gathered or not exchange.holds_shards):
                pieces = owners.deal(pieces_of(plan, method, ranks, fair_share), together=method.whole_model)
                group = (GatheredGroup if exchange.holds_shards else OwnedGroup)(members, recipe, machine, pieces)
            else:
                group = CompressedGroup(members, recipe)
        group.entries = -(-sum(math.prod(info.shape) for info in plan) // shards)
        groups.append(group)
    return groups
