"""OUTPUT STEPS: a stock Fabric loop."""

import sys

import job
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader, DistributedSampler

output, steps = sys.argv[1:]
fabric = Fabric(loggers=CSVLogger(output, flush_logs_every_n_steps=1))
fabric.launch()
model = job.Model()
model, optimizer = fabric.setup(model, job.optimizer(model))
samples = job.samples(2 * job.BATCH * int(steps))
for batch in fabric.setup_dataloaders(
    DataLoader(samples, job.BATCH, sampler=DistributedSampler(samples, shuffle=False))
):
    loss = model(**batch)["loss"]
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    fabric.log("loss", loss)
    fabric.save(f"{output}/last.ckpt", {"model": model})
