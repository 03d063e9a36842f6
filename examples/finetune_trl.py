"""Fine-tunes distilgpt2 with TRL's SFTTrainer and one added line. On GPUs, leave out ACCELERATE_USE_CPU.

ACCELERATE_USE_CPU=true torchrun --nproc-per-node=2 examples/finetune_trl.py [--lora]

GRADCOMP_CONFIG=slow-link chooses local steps.
"""

import torch
from datasets import Dataset
from finetuning import CONTEXT, load_model, parse_options, reference_paragraphs
from trl import SFTConfig, SFTTrainer

from gradcomp_lightning import enable_compression


def main() -> None:
    options = parse_options(__doc__)
    arguments = SFTConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=options.lr,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        max_length=CONTEXT,
        bf16=torch.cuda.is_available(),
        eval_on_start=True,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    )
    texts = [text for text in reference_paragraphs() if len(text) > CONTEXT]
    data = Dataset.from_dict({"text": texts}).train_test_split(options.held_out, seed=0)
    trainer = SFTTrainer(load_model(options), arguments, train_dataset=data["train"], eval_dataset=data["test"])
    compression = enable_compression(trainer)
    trainer.train()

    before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"Validation loss on {arguments.world_size} ranks: from {before:.4f} to {after:.4f}")
    trainer.accelerator.print(f"Sent {compression.get_stats().avg_compression_ratio:.1f}x fewer bytes than plain DDP")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
