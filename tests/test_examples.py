import argparse
import contextlib
import io
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

# The examples run in forks of this process, which pays for their imports once.
import lightning.pytorch.cli  # noqa: F401
import nbclient
import nbformat
import peft  # noqa: F401
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from examples.finetuning import load_text
from gradcomp_lightning.cli import runner
from tests.integrations.loops import on_launched_ranks
from tests.launch import ROOT, free_port, python
from tests.ranks import on_ranks


def test_demo(tmp_path):
    output = python("examples/demo.py", "--steps=12", f"--logs={tmp_path}")
    assert float(re.search(r"Validation loss: (\S+)", output)[1]) < 5
    assert float(re.search(r"([\d.]+)x fewer", output)[1]) > 35
    assert (tmp_path / "demo/version_0/metrics.csv").exists()


def test_custom_method():
    assert "9.9x smaller; 100 of 500 rows arrived" in python("examples/custom_method.py")


def run_example(name, *arguments, through_runner=False):
    """What an example prints, when run inside this process."""
    path = ROOT / "examples" / name
    sys.argv, sys.path[0] = [str(path), *map(str, arguments)], str(path.parent)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if through_runner:
            runner.main(["--", *sys.argv])
        else:
            runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """One layer of distilgpt2's width, which decides what LoRA's matrices save, with a vocabulary of bytes."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.save_pretrained(folder)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_layer=1, n_inner=256)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def untrained_loss(small_model):
    """The validation loss that the fine-tuning examples would print if they learnt nothing.

    The Trainer averages over another count of tokens than the model does, so each has a figure of its own.
    """

    def evaluate(rank):
        _, validation = load_text(argparse.Namespace(model=small_model, held_out=8))
        tokens = torch.stack([sample["input_ids"] for sample in validation])
        model = GPT2LMHeadModel.from_pretrained(small_model)
        trainer = Trainer(model, TrainingArguments(str(small_model / "evaluation"), use_cpu=True))
        return {"model": model(tokens, labels=tokens).loss.item(), "trainer": trainer.evaluate(validation)["eval_loss"]}

    return on_ranks(evaluate, ranks=1)[0]


@pytest.mark.parametrize(("flags", "saving", "gain"), [([], 35, 0.5), (["--lora"], 4, 0.03)])
@pytest.mark.slow
def test_finetuning_with_accelerate(flags, saving, gain, small_model, untrained_loss, tmp_path):
    options = [f"--model={small_model}", "--steps=2", "--held-out=8", f"--output={tmp_path}", *flags]
    output, _ = on_launched_ranks(lambda rank: run_example("finetune_accelerate.py", *options, through_runner=True))
    assert float(re.search(r"Validation loss on 2 ranks: (\S+)", output)[1]) < untrained_loss["model"] - gain
    assert EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("compression/ratio")[-1].value > saving
    assert list(tmp_path.glob("*model.safetensors"))


@pytest.mark.parametrize(("flags", "saving", "gain"), [([], 35, 0.5), (["--lora"], 4, 0.03)])
@pytest.mark.slow
def test_finetuning_with_the_trainer(flags, saving, gain, small_model, untrained_loss, tmp_path):
    options = [f"--model={small_model}", "--steps=2", "--held-out=8", f"--output={tmp_path}", *flags]
    output, _ = on_launched_ranks(lambda rank: run_example("finetune_trainer.py", *options))
    assert float(re.search(r"Validation loss on 2 ranks: (\S+)", output)[1]) < untrained_loss["trainer"] - gain
    assert float(re.search(r"([\d.]+)x fewer", output)[1]) > saving
    assert list(tmp_path.glob("*model.safetensors"))


@pytest.mark.parametrize(
    ("spec", "flags", "saving", "gain"), [("default", [], 35, 0.5), ("fast-link", ["--lora"], 4, 0.03)]
)
def test_finetuning_with_trl(spec, flags, saving, gain, small_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADCOMP_CONFIG", spec)
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry.
    options = [f"--model={small_model}", "--steps=4", "--held-out=8", f"--output={tmp_path}", *flags]
    output, _ = on_launched_ranks(lambda rank: run_example("finetune_trl.py", *options))
    before, after = map(float, re.search(r"on 2 ranks: from (\S+) to (\S+)", output).groups())
    assert after < before - gain
    assert float(re.search(r"([\d.]+)x fewer", output)[1]) > saving
    assert list(tmp_path.glob("*model.safetensors"))


def test_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/notebook.ipynb", 4), cwd=tmp_path)
    output = "".join(each.get("text", "") for cell in notebook.cells for each in cell.get("outputs", ()))
    assert output.count("'default' is on.") == output.count("In 48 steps this rank sent") == 1
    assert float(re.search(r"layers.2.weight: (\S+)x fewer", output)[1]) > 20
    assert int(re.search(r"accuracy: (\d+)%", output)[1]) > 80
    assert float(re.search(r"Compression ratio: (\S+)", output)[1]) > 15


@pytest.mark.filterwarnings("ignore:Both lightning and pytorch_lightning")
def test_lightning_cli(tmp_path):
    options = [f"--config={ROOT}/examples/configs/lightning_cli.yaml", "--model.width=32", "--trainer.max_steps=10"]
    options += [f"--trainer.default_root_dir={tmp_path}"]
    on_launched_ranks(lambda rank: run_example("lightning_cli.py", "fit", *options))
    logs = tmp_path / "lightning_logs/version_0"
    assert EventAccumulator(str(logs)).Reload().Scalars("compression/ratio")[-1].value > 10
    assert "CompressedDDPStrategy" in (logs / "config.yaml").read_text()


def test_ddp_on_two_machines():
    def machine(rank, port):
        flags = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        script = ["examples/ddp_two_machines.py", "--steps=3"]
        return python("-m", "torch.distributed.run", *flags, *script, CUDA_VISIBLE_DEVICES="")

    with ThreadPoolExecutor() as pool:
        outputs = pool.map(machine, range(2), [free_port()] * 2)
    first, second = (re.search(r"of 2: validation loss (\S+), (\S+)x fewer", output).groups() for output in outputs)
    assert first[0] == second[0]
    assert float(first[1]) > 35


def test_adaptive_clipping(tmp_path):
    [output] = on_ranks(lambda rank: run_example("adaptive_clipping.py", f"--plot={tmp_path}/plot.png"), ranks=1)
    without, clipped = map(float, re.findall(r"([\d.]+)%", output))
    assert without < 90 < clipped
    assert (tmp_path / "plot.png").exists()
