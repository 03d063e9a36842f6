import subprocess
import sys

import pytest
import torch
from transformers import GPT2Config

from benchmarks import codecs, contenders, link, overhead
from benchmarks.run import Run, execute
from benchmarks.textbook import TEXTBOOK
from gradcomp_lightning import GradientCompressor
from tests.models import mlp, train, weights_of
from tests.ranks import assert_identical, on_ranks


@pytest.mark.parametrize("spec", TEXTBOOK)
def test_a_textbook_version_loses_as_much_as_ours(spec):
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(codecs.DEVICE)
    compressor = GradientCompressor("ef21:momentum=0" if spec == "ef21" else spec)
    ours = compressor.decompress(compressor.compress(x, "x"))
    assert (TEXTBOOK[spec](x) - x).norm().item() == pytest.approx((ours - x).norm().item(), rel=0.15)
    assert all(ms > 0 for ms in codecs.measure(spec, {"x": x}, ["encode", "both", "compressor", "busy"], 0).values())


@pytest.mark.parametrize("peer", ["ddp", "torch-fp16", "torch-powersgd-2", "torch-local-2"])
def test_the_peers_keep_their_replicas_together(peer):
    def run(rank):
        model = mlp().to(codecs.DEVICE)
        contender = contenders.set_up(peer, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        for step in range(3):
            train(contender.model, optimizer, rank, [step])
            contender.after_step()
        return weights_of(model)

    assert_identical(*on_ranks(run))


def test_the_overhead_benchmark_trains_each_contender():
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    times = on_ranks(lambda _: [overhead.measure(name, config, 32, 0)[0] for name in ("ddp", "fast-link")], 1)[0]
    assert min(times) > 0


@pytest.mark.slow
def test_a_run_counts_its_bytes_and_is_kept_in_the_journal(tmp_path):
    if subprocess.call(link.isolated(["true"])):
        pytest.skip("network namespaces are not allowed here")
    run, journal = Run("default", "gpt-128", steps=8, megabits=100), tmp_path / "journal.jsonl"
    result = execute(run, journal)
    assert 0.85 * result["logged_ratio"] < result["fewer_bytes"] < result["logged_ratio"]
    assert execute(run, journal) == result


@pytest.mark.slow
def test_the_overlap_benchmark_fills_a_row():
    if subprocess.call(link.isolated(["true"])):
        pytest.skip("network namespaces are not allowed here")
    options = "--loops bare --ranks 2 --compute-ms 0 --round-trip 0 --steps 6"
    table = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.overlap", "slow-link", *options.split()], text=True
    )
    loop, ranks, config, *figures = table.splitlines()[-1].strip("| ").split(" | ")[:6]
    assert (loop, ranks, config) == ("bare", "2", "slow-link")
    assert min(map(float, figures)) > 0
