"""Fine-tunes distilgpt2 in a stock Accelerate loop. The launcher adds the compression:

gradcomp launch --num_processes 2 examples/finetune_accelerate.py [--lora]
gradcomp launch --config_file examples/configs/accelerate_cpu.yaml examples/finetune_accelerate.py
tensorboard --logdir runs/finetune
"""

import itertools

import torch
from accelerate import Accelerator
from finetuning import load_model, load_text, parse_options
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup


def main() -> None:
    options = parse_options(__doc__)
    accelerator = Accelerator(log_with="tensorboard", project_dir=options.output)
    accelerator.init_trackers("logs")
    model, (train, validation) = load_model(options), load_text(options)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.lr)
    schedule = get_linear_schedule_with_warmup(optimizer, options.steps // 12, options.steps)
    model, optimizer, train, validation = accelerator.prepare(
        model, optimizer, DataLoader(train, batch_size=4, shuffle=True), DataLoader(validation, batch_size=4)
    )

    model.train()
    batches = itertools.chain.from_iterable(itertools.repeat(train))
    for step, batch in enumerate(itertools.islice(batches, options.steps), 1):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=step)

    model.eval()
    with torch.no_grad():
        losses = torch.stack([model(**batch).loss for batch in validation])
    loss = accelerator.reduce(losses.mean(), "mean")
    accelerator.print(f"Validation loss on {accelerator.num_processes} ranks: {loss:.4f}")
    accelerator.end_training()
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(options.output)


if __name__ == "__main__":
    main()
