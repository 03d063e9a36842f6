"""The FSDP2 cells of docs/support.md that no test of a feature covers: each recipe learns as under plain FSDP2."""

import torch
from torch.distributed.fsdp import fully_shard

from gradcomp_lightning import GradientProcessor, hybrid_mesh, register_compression
from tests.models import loss_at, mlp
from tests.ranks import DEVICE, assert_identical, on_ranks
from tests.sharded import whole

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, 0.5),
    "muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 0.01, ns_steps=1),
}


def trained(recipe, spec, mesh, rank):
    """The held-out loss and the weights. A `spec` of None gives plain FSDP2."""
    model = mlp().to(DEVICE)
    busy = recipe == "features"
    if busy:
        model[2].unused = torch.nn.Parameter(torch.ones(8, 8, device=DEVICE))
        model[2].compile(backend="eager")
    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = OPTIMIZERS.get(recipe, lambda parameters: torch.optim.AdamW(parameters, 2e-3))(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=busy)
    sync = spec and register_compression(model, spec, optimizer, scaler)
    if busy:
        GradientProcessor({"clipping": 0.5, "centralization": True}).attach(optimizer)
    for step in range(12):
        optimizer.zero_grad()
        scaler.scale(loss_at(model, step, rank)).backward()
        scaler.step(optimizer)
        scaler.update()
    if sync:
        sync.synchronize()
        assert sync.get_stats().avg_compression_ratio > 3
    with torch.no_grad():
        return loss_at(model.eval(), 99, 0, 512).item(), whole(model.state_dict())


def test_recipes_learn_as_under_plain_fsdp2():
    """The last has an unused parameter, a compiled layer, a GradScaler and gradient processing."""
    both = ["default:warmup_steps=1", "fast-link"]
    recipes = {"sgd": both, "muon": both[:1], "features": both}

    def run(rank):
        mesh = hybrid_mesh(DEVICE.type, 2)
        return {name: [trained(name, spec, mesh, rank) for spec in (None, *specs)] for name, specs in recipes.items()}

    first, *_, last = on_ranks(run, 4)
    untrained = loss_at(mlp().to(DEVICE), 99, 0, 512).item()
    for recipe, ((plain, _), *ours) in first.items():
        assert_identical(ours, last[recipe][1:])
        assert untrained - max(loss for loss, _ in ours) > 0.8 * (untrained - plain) > 0, recipe
