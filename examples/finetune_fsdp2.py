"""Fine-tunes GPT-2 with the transformers Trainer: FSDP2 inside each machine, and local steps between the machines.

On each of two GPU machines, with its own number and the first machine's address:

    gradcomp launch --config_file examples/configs/fsdp2_gpu.yaml --machine_rank 0 --main_process_ip HOST \\
        examples/finetune_fsdp2.py

On one computer, where four CPU ranks stand for two machines:

    ACCELERATE_USE_CPU=true GRADCOMP_CONFIG=slow-link torchrun --nproc-per-node=4 examples/finetune_fsdp2.py --shards 2

Run it again, and it resumes from its latest checkpoint.
"""

import argparse
import os

import torch
from accelerate import DistributedType, ParallelismConfig
from finetuning import Samples, load_text
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from gradcomp_lightning import enable_compression, latest_checkpoint


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--shards", type=int, help="the ranks that share a replica; by default those of a machine")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--save-steps", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4, help="per rank")
    parser.add_argument("--held-out", type=int, default=64, help="the number of validation samples")
    parser.add_argument("--output", default="runs/fsdp2")
    return parser.parse_args()


def training_arguments(options: argparse.Namespace) -> TrainingArguments:
    shards = options.shards or int(os.environ["LOCAL_WORLD_SIZE"])
    replicas = int(os.environ["WORLD_SIZE"]) // shards
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=1e-4,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        logging_steps=6,
        eval_strategy="steps",
        eval_steps=options.save_steps,
        save_steps=options.save_steps,
        fsdp=True,
        # Each rank writes its own shards. A full checkpoint would be sent over the slow link when it is loaded.
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        parallelism_config=ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=shards),
    )
    if arguments.device.type == "cpu":  # FSDP2 works on CPUs too, but Accelerate turns it on only for GPUs.
        arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return arguments


@torch.no_grad()
def validation_loss(model: torch.nn.Module, samples: Samples, device: torch.device) -> float:
    batches = torch.stack([sample["input_ids"] for sample in samples]).to(device).split(8)
    return sum(model.eval()(tokens, labels=tokens).loss.item() * len(tokens) for tokens in batches) / len(samples)


def main() -> None:
    options = parse_options()
    arguments = training_arguments(options)
    train, validation = load_text(options)
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=validation)
    compression = enable_compression(trainer)  # The launch config chooses the preset.
    trainer.train(latest_checkpoint(f"{options.output}/checkpoint-*", "trainer_state.json"))

    say, folder = trainer.accelerator.print, f"{options.output}/final"
    say(f"Sent {compression.get_stats().avg_compression_ratio:.1f}x fewer bytes between the machines than plain FSDP2")
    say(f"Validation loss of the sharded model: {validation_loss(model, validation, arguments.device):.4f}")
    trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(folder)
    if trainer.is_world_process_zero():
        loaded = AutoModelForCausalLM.from_pretrained(folder).to(arguments.device)
        say(f"Validation loss after from_pretrained: {validation_loss(loaded, validation, arguments.device):.4f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
