"""What the fine-tuning examples share: a pretrained model, and the language reference that ships with Python."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

CONTEXT = 64
Samples = list[dict[str, torch.Tensor]]


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--lora", action="store_true", help="train rank-8 adapters only; needs peft")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--held-out", type=int, default=64, help="the number of validation samples")
    parser.add_argument("--output", default="runs/finetune")
    options = parser.parse_args()
    options.lr = 1e-3 if options.lora else 1e-4
    return options


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    if not options.lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))


def reference_paragraphs() -> list[str]:
    return list(dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")))


def reference_tokens(model: str) -> torch.Tensor:
    paragraphs = reference_paragraphs()
    return torch.tensor(AutoTokenizer.from_pretrained(model).encode("\n".join(paragraphs), verbose=False))


def load_text(options: argparse.Namespace) -> tuple[Samples, Samples]:
    """Training samples, and validation samples from the end of the text."""
    tokens = reference_tokens(options.model)
    samples = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, CONTEXT, CONTEXT)]
    return samples[: -options.held_out], samples[-options.held_out :]
