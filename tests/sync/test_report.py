"""What a sync tells its user: each parameter's figures, the line at the start and the summary at the end."""

import gc
import re

import pytest
from torch.distributed.fsdp import fully_shard

from gradcomp_lightning import CompressionConfig, PowerSGD, TopK, hybrid_mesh, register_compression
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.spec import PRESETS, describe
from tests.models import mlp, train, wrap
from tests.ranks import DEVICE, on_ranks


@pytest.mark.parametrize("spec", ["default", "signsgd;0.*=none", "threshold", "layerwise", "none", "slow-link"])
def test_the_layers_bytes_add_up_to_those_that_were_sent(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), spec)
        train(ddp, optimizer, rank, range(12))
        sync.metrics()
        train(ddp, optimizer, rank, range(12, 36))
        layers = sync.layer_stats()
        assert [(name, layer.dense_bytes) for name, layer in layers.items()] == [
            (name, parameter.nbytes) for name, parameter in ddp.module.named_parameters()
        ]
        assert all(layer.ratio == layer.dense_bytes / layer.bytes for layer in layers.values())
        assert sum(layer.bytes for layer in layers.values()) == pytest.approx(
            sync.metrics()["compression/bytes_sent"], rel=0.15
        )

    on_ranks(run)


def test_a_sharded_model_reports_its_shards_and_one_rank_speaks(caplog):
    def run(rank):
        model = fully_shard(mlp().to(DEVICE), mesh=hybrid_mesh(DEVICE.type, ranks_per_machine=2))
        layers = register_compression(model, "quantization:bits=16;4.*=none").layer_stats()
        assert (layers["2.weight"].method, layers["2.weight"].bytes) == ("quantization:bits=16", 128 * 256 * 2)
        assert (layers["4.weight"].method, layers["4.weight"].ratio) == ("none", 1)
        return caplog.text.count("is on.")

    assert on_ranks(run, 4) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *((name, name) for name in PRESETS),
        (None, "default"),
        (CompressionConfig(warmup_steps=5, overrides={"a.*": "none"}), "default:warmup_steps=5;a.*=none"),
        ({"method": "slow-link", "local_steps": 12}, "slow-link:local_steps=12"),
        (PowerSGD(rank=8, bits=4), "powersgd:rank=8,bits=4"),
        (TopK(0.01), "topk:k=0.01"),
    ],
)
def test_messages_call_a_config_by_its_preset(config, words):
    assert describe(resolve_config(config)) == words
    assert resolve_config(words) == resolve_config(config)


@pytest.mark.parametrize("ending", ["removed", "dropped"])
def test_one_line_at_the_start_and_one_at_the_end(ending, caplog):
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "default")
        assert caplog.text.count("'default' is on.") == (rank == 0)
        train(ddp, optimizer, rank, range(10))
        ratio = sync.get_stats().avg_compression_ratio
        if ending == "removed":
            sync.remove()
            assert ("In 10 steps" in caplog.text) == (rank == 0)
        del ddp, optimizer, sync
        gc.collect()
        return re.findall(r"In 10 steps this rank sent \S+ kB in place of (\S+) MB \((\S+)x fewer", caplog.text), ratio

    (first, ratio), (second, _) = on_ranks(run)
    assert first == [(f"{10 * sum(p.nbytes for p in mlp().parameters()) / 1e6:.1f}", f"{ratio:.1f}")]
    assert second == []
