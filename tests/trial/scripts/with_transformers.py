"""OUTPUT STEPS: a stock script for the transformers Trainer, which saves, logs and pushes."""

import sys

import job
from transformers import Trainer, TrainingArguments

output, steps = sys.argv[1:]
arguments = TrainingArguments(
    output,
    num_train_epochs=1,
    per_device_train_batch_size=job.BATCH,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    logging_steps=1,
    save_steps=5,
    save_total_limit=1,
    report_to="tensorboard",
    push_to_hub=True,
)
model = job.Model()
samples = job.samples(2 * job.BATCH * int(steps))


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(samples))


InOrder(model, arguments, train_dataset=samples, optimizers=(job.optimizer(model), None)).train()
sys.exit("This line stands for an upload, which a trial must not reach.")
