import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
import transformers

from gradcomp_lightning.cli import check, forecast, model_outline, preflight, rehearsal
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.ops import quantized
from tests.models import Probe, deliver, gradients_at, wrap
from tests.ranks import DEVICE, on_ranks


def run_check(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return check.main(list(arguments)), output.getvalue()


def test_it_passes_and_forecasts_from_the_link(monkeypatch):
    measure = preflight.measure_link
    monkeypatch.setattr(forecast, "_SAMPLE_ON_CPU", 2**16)
    monkeypatch.setattr(preflight, "_LARGEST_PROBE", 2**20)
    monkeypatch.setattr(preflight, "measure_link", lambda link: measure(link)._replace(latency=0.25, per_byte=0.75e-6))
    (code, text), *others = on_ranks(lambda rank: run_check("--parameters", "10M", "--step-ms", "3000"), 3)
    assert (code, others) == (0, [(0, "")] * 2)
    assert "ok      all-to-all" in text
    assert re.search(r"plain DDP +1x +0 +42,000 +1.00x", text)  # 3 s, four hops, and 40 s of which 2 hide
    saving, speed_up = re.search(r"default +(\d+)x .* ([\d.]+)x +[\d.]+x ", text).groups()
    sent = rehearsal.rehearse(resolve_config("default"), model_outline.transformer(1e7, torch.float32).infos, 3, DEVICE)
    assert int(saving) == pytest.approx(4 / 3 * 4e7 / sent.bytes_sent, rel=0.06)
    assert 1 < float(speed_up) <= 41 / 3
    to_a_loss = {
        name: float(x) for name, x in re.findall(r"(\S+-link\S*|default) .* ([\d.]+)x[ \d.]+$", text, re.MULTILINE)
    }
    assert to_a_loss[re.search("'auto' would choose '(.*)'", text)[1]] == max(to_a_loss.values())


def test_a_wrong_collective_on_one_rank_fails_it_on_all():
    def run(rank):
        all_to_all = dist.all_to_all_single

        def wrong(out, rows, **options):
            rows[rank] += rank  # The row that stays on this rank.
            return all_to_all(out, rows, **options)

        dist.all_to_all_single = wrong
        return run_check()

    (code, text), (other_code, _) = on_ranks(run)
    assert (code, other_code) == (1, 1)
    assert "FAILED  all-to-all: rank 1" in text


def test_one_process_checks_the_kernels(monkeypatch):
    code, text = run_check()
    assert code == 0
    assert "no link to measure" in text
    monkeypatch.setattr(quantized, "dequantize", lambda out, *_: out.fill_(1))
    code, text = run_check("--device", DEVICE.type)
    assert code == 1
    assert "FAILED  kernels of default" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--parameters 12Q", "'12Q' is not a positive number"),
        ("--machines 4", "their link as --megabits"),
        ("--megabits 100", "give --machines too"),
        ("--machines 2 --megabits 10 --ranks-per-machine 4 --shards 3", "--shards must divide"),
        ("--shards 0", "'0' is not a whole number"),
        ("--model absent.safetensors", "no such file"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        check.main(arguments.split())
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("parameters", [3e3, 4e5, 124e6, 7e9])
def test_a_size_becomes_a_transformer_of_that_size(parameters):
    assert model_outline.transformer(parameters, torch.float32).entries == pytest.approx(parameters, rel=0.02)


def test_a_config_and_a_weights_file_give_the_models_shapes(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes))
    model.save_pretrained(tmp_path)
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    from_config = model_outline.read(str(tmp_path / "config.json"), torch.float32)
    assert ([info.shape for info in from_config.infos], from_config.has_buffers) == (shapes, True)
    from_file = model_outline.read(str(tmp_path / "model.safetensors"), torch.float32)
    assert sorted(info.shape for info in from_file.infos) == sorted(shapes)


@pytest.mark.parametrize("spec", ["default", "fast-link"])
def test_a_rehearsal_sends_what_real_ranks_do(spec):
    shapes = [(256, 256), (256,)] * 3

    def run(rank):
        (ddp, optimizer, sync), totals = wrap(Probe(shapes), spec), []
        for step in range(9):
            deliver(ddp, gradients_at(step, rank, shapes))
            optimizer.step()
            totals.append(sync.meter.sent_bytes)
        return (totals[-1] - totals[-4]) / 3, max(engine.hops for engine in sync.averager.engines)

    sent, hops = on_ranks(run, 3)[0]
    infos = model_outline.Outline.of(shapes, torch.float32).infos
    rehearsed = rehearsal.rehearse(resolve_config(spec), infos, 3, DEVICE)
    assert (rehearsed.bytes_sent, rehearsed.hops) == (pytest.approx(sent, rel=0.03), hops)


def described(arguments, monkeypatch):
    """On a machine with no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, text = run_check(*f"--machines 4 --ranks-per-machine 8 --megabits 1000 {arguments}".split())
    assert code == 0
    return text


def test_a_described_cluster_gets_its_step_time(monkeypatch):
    text = described("--parameters 1B --step-ms 3000 --latency-ms 50 --shards 8", monkeypatch)
    # 6 GB leave each machine in 48 s, of which 2 hide, after the four hops of a tree.
    step, gigabytes = re.search(r"plain FSDP2 +1x +0 +([\d,]+) .* ([\d.]+)$", text, re.MULTILINE).groups()
    assert step == "49,200"
    assert 16e9 / 8 < float(gigabytes) * 2**30 < 4e9
    assert "fit" not in text


def test_it_says_what_will_not_fit_and_its_remedies_fit(monkeypatch):
    job = "--parameters 1.3B --card-gb 40"
    assert "All of these fit" in described(f"{job} --shards 8", monkeypatch)
    assert "Plain training will not fit. It would with 2 shards" in described(f"{job} --training-gb 37", monkeypatch)
    text = described(f"{job} --training-gb 32", monkeypatch)
    card, host = re.search(
        r"'slow-link' will not fit. It would with 2 shards .* offload=true \((\S+) GB, and (\S+) GB", text
    ).groups()
    copy = 4 * 1.3e9 / 2**30
    assert 32 < float(card) < 32 + 0.3 * copy
    assert 8 * copy < float(host) < 8 * 4 * copy
    assert "offload=true (" not in described(f"{job} --training-gb 32 --host-gb 32", monkeypatch)
    assert "more cards" in described("--parameters 70B --card-gb 40", monkeypatch)
