"""Fine-tunes distilgpt2 with the transformers Trainer and one added line. On GPUs, leave out ACCELERATE_USE_CPU.

ACCELERATE_USE_CPU=true torchrun --nproc-per-node=2 examples/finetune_trainer.py [--lora]
"""

from finetuning import load_model, load_text, parse_options
from transformers import Trainer, TrainingArguments

from gradcomp_lightning import enable_compression


def main() -> None:
    options = parse_options(__doc__)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.lr,
        warmup_steps=options.steps // 12,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        logging_steps=10,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    )
    train, validation = load_text(options)
    trainer = Trainer(load_model(options), arguments, train_dataset=train, eval_dataset=validation)
    compression = enable_compression(trainer)  # or, for example: enable_compression(trainer, "slow-link")
    trainer.train()

    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"Validation loss on {arguments.world_size} ranks: {loss:.4f}")
    trainer.accelerator.print(f"Sent {compression.get_stats().avg_compression_ratio:.1f}x fewer bytes than plain DDP")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
