"""OUTPUT STEPS [HABIT...]: a stock Lightning script for one device, with a logger and checkpoints."""

import sys

import job
import lightning
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, DistributedSampler

output, steps, *habits = sys.argv[1:]
strategy = "auto"
if "mentions" in habits:
    from gradcomp_lightning import CompressedDDPStrategy

    strategy = CompressedDDPStrategy("topk:k=0.25")
if "shards" in habits:
    strategy = "fsdp"


class Uploader(CSVLogger):
    def log_metrics(self, *_, **__):
        sys.exit("This line stands for an upload, which a trial must not reach.")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = job.Model()

    def train_dataloader(self):
        samples = job.samples(2 * job.BATCH * int(steps))
        return DataLoader(samples, job.BATCH, sampler=DistributedSampler(samples, shuffle=False))

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss)
        self.logger.experiment.log_metrics({"by hand": 1})
        if "mentions" in habits:
            strategy.sync.get_stats()
        return loss

    def configure_optimizers(self):
        return job.optimizer(self)


checkpoints = ModelCheckpoint(output, every_n_train_steps=5, save_last=True, enable_version_counter=False)
trainer = lightning.Trainer(
    strategy=strategy,
    devices=1,
    max_epochs=0 if "finished" in habits else 1,
    log_every_n_steps=1,
    logger=[CSVLogger(output), Uploader(output)],
    callbacks=[checkpoints, LearningRateMonitor(), EarlyStopping("loss")],
)
module = Module()
assert len(trainer.loggers) == 2 and trainer.logger.log_dir.startswith(output)  # Checkpoints may be looked for there.
if "tunes" in habits:
    Tuner(trainer).lr_find(module, num_training=26, early_stop_threshold=None, update_attr=False)
trainer.fit(module)
sys.exit("This line stands for an upload, which a trial must not reach.")
