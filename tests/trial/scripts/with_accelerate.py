"""OUTPUT STEPS [HABIT...]: a stock Accelerate loop that saves, logs and pushes as it goes."""

import os
import signal
import sys

import job
import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader


class Uploader(GeneralTracker):
    name, requires_logging_directory, tracker = "uploader", False, None

    def log(self, *_, **__):
        sys.exit("This line stands for an upload, which a trial must not reach.")


output, steps, *habits = sys.argv[1:]
accumulated = 2 if "accumulates" in habits else 1
project = ProjectConfiguration(output, automatic_checkpoint_naming=True, total_limit=1, iteration=5)
hooks = [DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)] * ("hooks" in habits)
accelerator = Accelerator(
    project_config=project,
    log_with=["tensorboard", Uploader()],
    gradient_accumulation_steps=accumulated,
    kwargs_handlers=hooks,
)
accelerator.init_trackers("logs")
if accelerator.is_main_process:
    accelerator.get_tracker("tensorboard").writer.add_text("note", "by hand")
if "mentions" in habits:
    from gradcomp_lightning import enable_compression

    compression = enable_compression(accelerator, "topk:k=0.25")
if "pushes" in habits:
    from huggingface_hub import HfApi, upload_folder

    repo_id = HfApi().create_repo("model", exist_ok=True).repo_id

model = job.Model()
if "names" in habits:
    model.register_parameter("<script>alert(1)</script>$x_$&amp;", model.layers[0].weight)
loader = DataLoader(job.samples(2 * job.BATCH * int(steps)), job.BATCH // accumulated)
model, optimizer, loader = accelerator.prepare(model, job.optimizer(model), loader)
for step, batch in enumerate(loader):
    if "unseeded" in habits:
        batch["inputs"] += int.from_bytes(os.urandom(2), "big") / 2**20
    with accelerator.accumulate(model):
        loss = model(**batch)["loss"]
        (torch.Tensor.backward if "bypasses" in habits else accelerator.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.log({"loss": loss.item()}, step=step)
    assert step < 26 or "bypasses" not in habits, "The trial should have given up."
    if step == 3 and accelerator.process_index == 1:
        if "raises" in habits:
            raise KeyError("no such column")
        if "dies" in habits:
            os.kill(os.getpid(), signal.SIGKILL)
    if step % 10 == 9 and "saves" in habits:
        accelerator.save_state()
    if step == 9 and "pushes" in habits:
        upload_folder(repo_id=repo_id, folder_path=output)
if "saves" in habits:
    accelerator.save_model(model, output)
    torch.save(model.state_dict(), os.path.join(output, "final.pt"))
