"""DTensor gradients on two ranks, against the same gradients unsharded."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from gradcomp_lightning.processing import GradientProcessor
from tests.processing.helpers import STAGES, gradients_at, processed
from tests.ranks import assert_identical, on_ranks, through_file

NOISELESS = STAGES | {"noise": None}
# Uneven shards, an empty shard, a split inside the output units, a replicated tensor and a plain one.
SHAPES = [(5, 4), (1, 6), (3, 5), (7,), (2, 3), (4,)]
PLACEMENTS = [Shard(0), Shard(0), Shard(1), Shard(0), Replicate(), None]


def run_sharded(processor, mesh, steps):
    results = []
    for step in steps:
        gradients = [
            whole if placement is None else distribute_tensor(whole, mesh, [placement], src_data_rank=None)
            for whole, placement in zip(gradients_at(step, SHAPES), PLACEMENTS, strict=True)
        ]
        if step == 2 and mesh.get_rank() == 1:
            gradients[0].to_local()[0, 0] = float("inf")
        processor.process_gradients(gradients)
        if step != 2:
            results.append([g.full_tensor() if isinstance(g, DTensor) else g for g in gradients])
    return results


def train_mlp(mesh=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    GradientProcessor(NOISELESS).attach(optimizer)
    for step in range(3):
        batch = gradients_at(step, [(8, 4)])[0]
        optimizer.zero_grad()
        model(batch if mesh is None else batch.chunk(2)[mesh.get_rank()]).square().mean().backward()
        optimizer.step()
    return [(p if mesh is None else p.full_tensor()).detach() for p in model.parameters()]


def scenarios(rank):
    mesh = init_device_mesh("cpu", (2,))
    processor, resumed = GradientProcessor(NOISELESS), GradientProcessor(NOISELESS)
    results = {"early": run_sharded(processor, mesh, range(5)), "state": through_file(processor.state_dict())}
    resumed.load_state_dict(results["state"])
    results |= {"late": run_sharded(processor, mesh, [5, 6]), "resumed": run_sharded(resumed, mesh, [5, 6])}
    results["fsdp"] = train_mlp(mesh)

    for name, shape in {"shards": (1, 2), "replicas": (2, 1)}.items():
        hybrid = init_device_mesh("cpu", shape)
        zeros = DTensor.from_local(torch.zeros(4000), hybrid, [Replicate(), Shard(0)])
        GradientProcessor({"noise": True}).process_gradients([zeros])
        results[name] = zeros.to_local()

    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.tensor([[3.0, 0], [0, 4]])[rank], mesh, [Partial()])
    optimizer = torch.optim.SGD([weight], lr=1)
    GradientProcessor({"clipping": 1}).attach(optimizer)
    optimizer.step()
    return results | {"partial": weight.detach().to_local()}


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(scenarios)


def test_stages_use_global_values_and_all_ranks_skip_an_overflow(ranks):
    whole = GradientProcessor(NOISELESS)
    assert_close(ranks[0]["early"], [processed(whole, gradients_at(step, SHAPES)) for step in (0, 1, 3, 4)])
    assert_identical(ranks[0]["early"], ranks[1]["early"])


def test_state_is_whole_and_resumes_on_any_number_of_ranks(ranks):
    assert_identical(ranks[0]["state"], ranks[1]["state"])
    assert_identical(ranks[1]["resumed"], ranks[1]["late"])
    single = GradientProcessor(NOISELESS)
    single.load_state_dict(ranks[0]["state"])
    assert_close([processed(single, gradients_at(step, SHAPES)) for step in (5, 6)], ranks[0]["late"])


def test_fully_shard_trains_like_one_process(ranks):
    assert_close(ranks[0]["fsdp"], train_mlp())


def test_noise_differs_between_shards_and_agrees_between_replicas(ranks):
    assert_close(torch.stack([rank["shards"] for rank in ranks]).cov(), 0.01 * torch.eye(2), atol=1e-3, rtol=0)
    assert ranks[0]["replicas"].std() > 0.09
    assert_identical(ranks[0]["replicas"], ranks[1]["replicas"])


def test_partial_gradients_are_summed_before_clipping(ranks):
    assert_close([rank["partial"] for rank in ranks], [torch.tensor([-0.6, -0.8])] * 2)
