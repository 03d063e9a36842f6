"""Small training jobs, each with one optimizer or feature of docs/support.md. Any driver can run them."""

import functools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import GradientProcessor
from gradcomp_lightning.torch_compat import local_shard
from tests.models import batch_at, mlp, weights_of
from tests.ranks import DEVICE, on_ranks


class Job:
    """The test MLP under AdamW. A subclass changes one thing."""

    scaler = None

    def model(self):
        return mlp().to(DEVICE)

    def optimizers(self, model):
        return [torch.optim.AdamW(model.parameters(), 2e-3)]

    def loss(self, model, step, data, size=32):
        inputs, labels = batch_at(step, data, size)
        return nn.functional.cross_entropy(self.logits(model, inputs.to(DEVICE), step, data).float(), labels.to(DEVICE))

    def logits(self, model, inputs, step, data):
        return model(inputs)

    def step(self, model, optimizers, step, data):
        model.zero_grad()
        self.loss(model, step, data).backward()
        for optimizer in optimizers:
            optimizer.step()

    def train(self, model, optimizers, steps, data):
        for step in steps:
            self.step(model, optimizers, step, data)

    def weights(self, model, optimizers):
        """All that must end the same on every rank."""
        return weights_of(model)

    @torch.no_grad()
    def held_out_loss(self, model):
        return self.loss(model, 10**4, 0, size=1024).item()


class Muon(Job):
    def optimizers(self, model):
        rest = [parameter for parameter in model.parameters() if parameter is not model[0].weight]
        return [torch.optim.Muon([model[0].weight], 0.02, ns_steps=2), torch.optim.AdamW(rest, 2e-3)]


class Adafactor(Job):
    def optimizers(self, model):
        return [torch.optim.Adafactor(model.parameters(), 0.05)]


class _AdamWOnMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 2e-3})
        masters = [weight.detach().float() for weight in self.param_groups[0]["params"]]
        self.inner = torch.optim.AdamW(masters, 2e-3)

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.param_groups[0]["params"], self.inner.param_groups[0]["params"], strict=True))
        for weight, master in pairs:
            master.grad = weight.grad.float()
        self.inner.step()
        for weight, master in pairs:
            weight.copy_(master)


class MasterWeights(Job):
    def model(self):
        return super().model().bfloat16()

    def optimizers(self, model):
        return [_AdamWOnMasters(model.parameters())]

    def logits(self, model, inputs, step, data):
        return model(inputs.bfloat16())

    def weights(self, model, optimizers):
        for weight, master in zip(model.parameters(), optimizers[0].inner.param_groups[0]["params"], strict=True):
            torch.testing.assert_close(local_shard(weight).float(), local_shard(master), rtol=2**-7, atol=1e-3)
        return weights_of(model)


class ScheduleFree(Job):
    def optimizers(self, model):
        import schedulefree

        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 3e-3)
        optimizer.train()
        return [optimizer]

    def weights(self, model, optimizers):
        optimizers[0].eval()  # This mixes the optimizer's other iterate in.
        return weights_of(model)


class LBFGS(Job):
    def optimizers(self, model):
        return [torch.optim.LBFGS(model.parameters(), 0.3, max_iter=3, history_size=3)]

    def step(self, model, optimizers, step, data):
        def closure():
            model.zero_grad()
            loss = self.loss(model, step, data, size=256)
            loss.backward()
            return loss

        optimizers[0].step(closure)


class Autocast(Job):
    def logits(self, model, inputs, step, data):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return model(inputs)


class Scaled(Job):
    """One machine overflows in some steps, also in its first."""

    def __init__(self):
        self.scaler = torch.amp.GradScaler(DEVICE.type)

    def step(self, model, optimizers, step, data):
        model.zero_grad()
        overflows = data == 1 and step in (0, 7, 8)
        self.scaler.scale(self.loss(model, step, data) * (torch.inf if overflows else 1)).backward()
        self.scaler.step(optimizers[0])
        self.scaler.update()


class Compiled(Job):
    def model(self):
        return torch.compile(super().model(), backend="aot_eager")


class _Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch, self.never = mlp(), nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, inputs, branches):
        return self.trunk(inputs) + (self.branch(inputs) if branches else 0)


class Unused(Job):
    """One layer is never used, and another only by the first machine in every third step."""

    def model(self):
        return _Branches().to(DEVICE)

    def logits(self, model, inputs, step, data):
        return model(inputs, data == 0 and step % 3 == 1)


class Masked(Job):
    """Half of a matrix is zero, and a gradient hook keeps it so."""

    def model(self):
        model = super().model()
        self.mask = (torch.rand(256, 256) < 0.5).to(DEVICE)
        model[2].weight.data.mul_(self.mask)
        model[2].weight.register_hook(self.mask.mul)
        return model

    def weights(self, model, optimizers):
        assert torch.equal(model[2].weight != 0, self.mask)
        return super().weights(model, optimizers)


class Processed(Job):
    def optimizers(self, model):
        (optimizer,) = super().optimizers(model)
        self.processor = GradientProcessor({"clipping": {"initial_clip_norm": 0.5}, "noise": {"scale": 1e-3}})
        self.processor.attach(optimizer, self.scaler)
        return [optimizer]

    def weights(self, model, optimizers):
        assert self.processor.get_current_clip_norm() != 0.5
        return super().weights(model, optimizers)


class AutocastScaledMasked(Autocast, Scaled, Masked):
    """Several features share a run, since starting one takes longer than its steps."""


class UnusedProcessed(Unused, Processed):
    pass


class _Lookup(nn.Module):
    """Adds a learnt offset for the largest input."""

    def __init__(self):
        super().__init__()
        self.trunk, self.table = mlp(), nn.Embedding(32, 4, sparse=True)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, inputs):
        return self.trunk(inputs) + self.table(inputs.argmax(1))


class Sparse(Job):
    def model(self):
        return _Lookup().to(DEVICE)

    def optimizers(self, model):
        table = [parameter for name, parameter in model.named_parameters() if "table" in name]
        rest = [parameter for name, parameter in model.named_parameters() if "table" not in name]
        return [torch.optim.AdamW(rest, 2e-3), torch.optim.SparseAdam(table, 2e-3)]


@functools.cache
def reference_loss(job, steps):
    """Under plain DDP on two ranks."""

    def run(rank):
        each = job()
        ddp = DistributedDataParallel(model := each.model(), find_unused_parameters=issubclass(job, Unused))
        optimizers = each.optimizers(model)
        each.train(ddp, optimizers, range(steps), rank)
        each.weights(model, optimizers)
        return each.held_out_loss(model)

    return on_ranks(run)[0]
