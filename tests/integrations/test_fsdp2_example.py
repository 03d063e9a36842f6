"""The transformers Trainer with FSDP2 and local steps, as examples/finetune_fsdp2.py runs it."""

import argparse
import os
import re
import shutil

import pytest
import safetensors.torch
import torch
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

import tests.sharded  # noqa: F401
from examples.finetuning import load_text
from tests.integrations.loops import on_launched_ranks
from tests.ranks import assert_identical, on_ranks
from tests.test_examples import run_example


def test_it_trains_resumes_exactly_and_saves_what_it_validated(tmp_path):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.save_pretrained(tmp_path)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_layer=1, n_embd=64, n_head=2)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    options = [f"--model={tmp_path}", f"--output={tmp_path}/run", "--shards=2", "--held-out=4", "--batch-size=1"]

    def run(rank):
        os.environ["GRADCOMP_CONFIG"] = "fast-link"
        return run_example("finetune_fsdp2.py", *options, "--steps=8", "--save-steps=5")

    def untrained_loss(rank):
        _, validation = load_text(argparse.Namespace(model=tmp_path, held_out=4))
        tokens = torch.stack([sample["input_ids"] for sample in validation])
        return GPT2LMHeadModel.from_pretrained(tmp_path)(tokens, labels=tokens).loss.item()

    def final_weights():
        return safetensors.torch.load((tmp_path / "run/final/model.safetensors").read_bytes())

    output, weights = on_launched_ranks(run, 4)[0], final_weights()
    sharded, loaded = map(float, re.findall(r"Validation loss .*: (\S+)", output))
    assert sharded == pytest.approx(loaded, abs=2e-4)
    assert loaded < on_ranks(untrained_loss, 1)[0] - 0.02
    assert float(re.search(r"([\d.]+)x fewer", output)[1]) > 8

    for folder in ("checkpoint-8", "final"):
        shutil.rmtree(tmp_path / "run" / folder)
    saved_at = (tmp_path / "run/checkpoint-5/trainer_state.json").stat().st_mtime_ns
    on_launched_ranks(run, 4)
    assert (tmp_path / "run/checkpoint-5/trainer_state.json").stat().st_mtime_ns == saved_at
    assert_identical(final_weights(), weights)
