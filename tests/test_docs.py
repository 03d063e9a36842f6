"""Every Python block of the README and of the manual runs as written, and the manual's lists and links are complete."""

import ast
import functools
import os
import re

import lightning
import pytest
import torch
import transformers
from accelerate import DistributedType
from torch.utils.data import DataLoader

import gradcomp_lightning
from gradcomp_lightning import CompressionConfig, TopK
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.spec import PRESETS
from tests.integrations import test_transformers
from tests.integrations.lightning_model import Classifier
from tests.integrations.loops import accelerate_steps, adamw, on_launched_ranks
from tests.integrations.test_hybrid import fsdp2_accelerator
from tests.launch import ROOT
from tests.models import Probe, batch_at, deliver, gradients_at, mlp, tensors_of, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical

PAGES = {path.stem: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# One needs a coordinator and one is a whole program: tests/elastic/test_interfaces.py and tests/trial/test_tutorial.py.
RUN_ELSEWHERE = {"elastic": 1, "tutorial": 1}
READERS = {}


def python_blocks(page):
    return re.findall(r"``` *py(?:thon|con)?\b.*?\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


class Page:
    """Runs a page's blocks in their order, in one namespace."""

    def __init__(self, name):
        self.name, self.blocks = name, python_blocks(name)
        self.names = {"__name__": "__main__", "torch": torch}

    def __getitem__(self, name):
        return self.names[name]

    def run(self, elided=None, **given):
        """Run the next block with the user's objects `given`, and return the values of its bare expressions.

        A line of `...` calls `elided`. A cluster shrinks to two machines of two ranks.
        """
        self.names |= given
        block = re.sub(r"\b(num_nodes|devices|dp_\w+_size)=\d+", r"\1=2", self.blocks.pop(0))
        values = []
        for statement in ast.parse(block).body:
            if ast.unparse(statement) == "...":
                elided()
            elif isinstance(statement, ast.Expr):
                values.append(eval(compile(ast.Expression(statement.value), self.name, "eval"), self.names))
            else:
                exec(compile(ast.Module([statement], []), self.name, "exec"), self.names)
        return values


def reads(page, ranks=2):
    """The function must run all blocks of the page, on each rank."""
    return lambda function: READERS.setdefault(page, (function, ranks))


def saving(sync):
    return sync.get_stats().avg_compression_ratio


def batches(rank, device=DEVICE):
    return [tuple(tensor.to(device) for tensor in batch_at(step, rank)) for step in range(12)]


def loader():
    return DataLoader(list(zip(*batch_at(0, 0, 96), strict=True)), batch_size=4)


@reads("README")
def readme(page, rank):
    page.run(model=Classifier())
    assert saving(page["trainer"].strategy.sync) > 15
    ddp, optimizer, _ = wrap(mlp(), None)
    page.run(ddp_model=ddp, optimizer=optimizer)
    train(ddp, optimizer, rank, range(2))
    assert saving(page["sync"]) > 15


@reads("lightning")
def lightning_page(page, rank):
    page.run(model=Classifier())
    assert saving(page["trainer"].strategy.sync) > 30
    page.run()
    assert isinstance(page["trainer"].strategy, gradcomp_lightning.CompressedDDPStrategy)
    page.run(model=(model := mlp()), optimizer=adamw(model.parameters()), loader=loader())
    assert saving(page["compression"]) > 20
    return weights_of(model)


@reads("accelerate")
def accelerate_page(page, rank):
    page.run(model=(model := mlp()), optimizer=adamw(model.parameters()), loader=loader())
    accelerate_steps(page["accelerator"], page["model"], page["optimizer"], range(2))
    assert saving(page["compression"]) > 30
    arguments = transformers.TrainingArguments("run", max_steps=12, save_strategy="no", disable_tqdm=True)
    page.run(model=(model := test_transformers.Classifier()), args=arguments, data=test_transformers.samples(6))
    assert saving(page["compression"]) > 20
    return weights_of(model)


@reads("ddp")
def ddp_page(page, rank):
    page.run(model=(model := mlp().to(DEVICE)), loader=batches(rank))
    assert saving(page["sync"]) > 20
    return weights_of(model)


@reads("local-steps")
def local_steps_page(page, rank):
    ddp, optimizer, sync = wrap(mlp(), "slow-link")
    train(ddp, optimizer, rank, range(4))
    page.run(sync=sync, model=ddp.module, prune=lambda model: model[2].weight.data[:100].zero_())
    assert not ddp.module.state_dict()["2.weight"][:100].any()


@reads("checkpoints")
def checkpoints_page(page, rank):
    ddp, optimizer, sync = wrap(mlp(), "default")
    train(ddp, optimizer, rank, range(2))
    saved = tensors_of(sync.state_dict())
    page.run(sync=sync, rank=rank, world_size=2)
    assert_identical(tensors_of(sync.state_dict()), saved)


@reads("configuration", ranks=1)
def configuration_page(page, rank):
    page.names |= {name: getattr(gradcomp_lightning, name) for name in ("CompressionConfig", "Quantization", "TopK")}
    forms, overrides = ({*map(resolve_config, page.run())} for _ in range(2))
    assert forms == {CompressionConfig(TopK(0.01), warmup_steps=100)}
    assert len(overrides) == 1


@reads("standalone", ranks=1)
def standalone_page(page, rank):
    page.run(gradient=torch.arange(1000.0))
    assert page["received"].nonzero().flatten().tolist() == list(range(990, 1000))


@reads("processing")
def processing_page(page, rank):
    page.run()
    page["trainer"].fit(Classifier())
    assert page["processing"].processor.get_current_clip_norm() != 1
    model = mlp().to(DEVICE)
    page.run(optimizer=adamw(model.parameters()), scaler=None)
    train(model, page["optimizer"], rank, [0])
    assert page["processor"].metrics()["gradients/noise_scale"] == pytest.approx(1e-3)


@reads("extending")
def extending_page(page, rank):
    shapes = [(64, 48)]
    (first,), (second,) = (gradients_at(0, each, shapes) for each in range(2))
    for spec in ("int8", "bf16"):
        page.run()
        ddp, _, _ = wrap(Probe(shapes), spec)
        (mean,) = deliver(ddp, gradients_at(0, rank, shapes))
        torch.testing.assert_close(mean, (first + second) / 2, rtol=0, atol=0.03)
    torch.testing.assert_close(page["received"], torch.linspace(-1, 1, 1000), rtol=0, atol=0.0051)
    page.run()
    ddp, optimizer, sync = wrap(mlp(), page["config"])
    train(ddp, optimizer, rank, range(20))
    assert sync.state_dict()["local"]["weights"]["2.weight"]["velocity"].any()


def layered_mlp():
    model = mlp().to(DEVICE)
    vars(model)["layers"] = [model[2]]
    return model


class LayeredClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.net = layered_mlp()


def fsdp_arguments(**options):
    """Accelerate turns FSDP on only for GPUs."""
    arguments = transformers.TrainingArguments(**options, max_steps=2, save_strategy="no", disable_tqdm=True)
    if arguments.device.type == "cpu":
        arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return arguments


@reads("fsdp2", ranks=4)
def fsdp2_page(page, rank):
    os.environ.update(GROUP_RANK=str(rank // 2), LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="2")
    model = layered_mlp()
    page.run(lambda: train(model, page["optimizer"], rank, range(7)), model=model)
    assert saving(page["sync"]) > 10

    (trainer,) = page.run(LightningModule=LayeredClassifier, Trainer=functools.partial(lightning.Trainer, max_steps=7))
    trainer.fit(page["Model"]())
    assert saving(trainer.strategy.sync) > 10

    fsdp2_accelerator(rank, dp_replicate_size=2, dp_shard_size=2)  # Later ones share its state.
    (run,) = page.run()
    page["accelerator"].prepare(other := mlp(), adamw(other.parameters()))
    assert isinstance(run.sync, gradcomp_lightning.HybridSync)

    given = {"model": test_transformers.Classifier(), "data": test_transformers.samples(2)}
    (run,) = page.run(TrainingArguments=fsdp_arguments, Trainer=transformers.Trainer, **given)
    page["trainer"].train()
    assert isinstance(run.sync, gradcomp_lightning.HybridSync)

    given = {"state": model.state_dict(), "folder": "saved", "rank": rank, "world_size": 4}
    page.run(lambda: train(model, page["optimizer"], rank, [7]), **given)
    assert page["sync"].state_dict()["local"]["steps"] == 7


@pytest.mark.parametrize("name", READERS)
def test_the_blocks_of_a_page_run(name, tmp_path, monkeypatch):
    reader, ranks = READERS[name]

    def run(rank):
        result = reader(page := Page(name), rank)
        assert page.blocks == [], "These blocks were not run."
        return result

    monkeypatch.chdir(tmp_path)
    results = on_launched_ranks(run, ranks)
    assert_identical(results[0], results[-1])


def test_no_other_page_has_a_block():
    counts = {page: len(python_blocks(page)) for page in PAGES.keys() - READERS.keys()}
    assert {page: count for page, count in counts.items() if count} == RUN_ELSEWHERE


def test_every_setting_and_preset_is_documented():
    page = PAGES["configuration"].read_text()
    assert [name for name in CompressionConfig.field_names() if f"`{name}`" not in page] == []
    page = PAGES["local-steps"].read_text()
    assert dict(re.findall(r"\| `([\w-]+-link)` \| `(\S+)`", page)) == {n: s for n, s in PRESETS.items() if "link" in n}


def test_the_specs_in_the_text_are_valid():
    text = "".join(path.read_text() for path in PAGES.values())
    specs = set(re.findall(r"`\"?([\w-]+:\w+=[\w.,=-]+)\"?`", text)) - {"name:key=value,..."}
    assert len(specs) > 10
    for spec in specs:
        resolve_config(spec)


def anchors_of(path):
    """Those of its headings, and of the names whose docstrings it shows."""
    text = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings] + re.findall(r"::: (\S+)", text)


def test_the_site_has_every_page_and_every_public_name():
    assert set(re.findall(r"([\w-]+)\.md", (ROOT / "mkdocs.yml").read_text())) ^ PAGES.keys() == {"index", "README"}
    shown = {anchor.rpartition(".")[2] for anchor in anchors_of(PAGES["api"])}
    assert {*gradcomp_lightning.__all__, *gradcomp_lightning.methods.__all__} - shown == set()


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
