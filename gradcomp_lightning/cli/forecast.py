"""What `gradcomp check` predicts for a model on a cluster: each preset's step time and memory, and what fits."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from gradcomp_lightning.cli.model_outline import Outline
from gradcomp_lightning.cli.rehearsal import rehearse
from gradcomp_lightning.comm.link import ring_bytes
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine.group import plan_groups
from gradcomp_lightning.tuning.cost_model import (
    AUTO_CHOICES,
    CODEC_SHARE,
    Cost,
    Job,
    best_overlap,
    best_preset,
    codec_seconds,
    estimate_cost,
    speed_up,
    step_seconds,
)
from gradcomp_lightning.tuning.measure import LinkSpeed
from gradcomp_lightning.tuning.memory import USABLE, extra_memory

GB = 2**30
# The share of a step that is the backward pass.
_BACKWARD = 2 / 3
# The entries on which a codec is timed.
_SAMPLE_ON_CPU, _SAMPLE_ON_GPU = 2**20, 2**26
# A sample cut into more shards would be mostly padding.
_MOST_REHEARSED = 8
# Plain training holds the weights, the gradients and Adam's two moments. DDP adds its buckets.
_TRAINING_COPIES = 4
# FSDP2 holds two layers whole, with their gradients. A layer is taken as this many of its largest tensor.
_GATHERED_TENSORS = 4


@dataclass(frozen=True)
class Cluster:
    """The link is one machine's way to the others. A single machine is described as one for each replica."""

    machines: int
    ranks_per_machine: int
    shards: int
    link: LinkSpeed
    uses_nccl: bool
    card_bytes: float = math.inf
    host_bytes: float = math.inf

    @property
    def replicas_per_machine(self) -> int:
        return self.ranks_per_machine // self.shards


@dataclass(frozen=True)
class Forecast:
    """A job, and the predictions for it.

    Args:
        model: Its parameters.
        cluster: What it runs on.
        compute: The seconds of a step without any transfer between machines.
        device: Where the codecs are timed. None: they are taken as a share of the step.
        training_bytes: The peak of plain training on a rank. None: only the model's own state is counted.
    """

    model: Outline
    cluster: Cluster
    compute: float
    device: torch.device | None
    training_bytes: float | None = None

    @property
    def job(self) -> Job:
        cluster = self.cluster
        replicas, peers = cluster.machines * cluster.replicas_per_machine, cluster.machines - 1
        all_reduce = cluster.link.per_byte * ring_bytes(self.model.nbytes, replicas)
        latency, hops = cluster.link.latency, 2 * (peers.bit_length() if cluster.uses_nccl else peers)
        # DDP broadcasts the buffers before each forward pass, down a tree. Local steps and FSDP2 do not.
        broadcast = latency * (1 + peers.bit_length()) / 2 * (self.model.has_buffers and cluster.shards == 1)
        # With gloo, a rank that comes late asks for a peer's bytes only after its own have left.
        turns = 1 if cluster.uses_nccl else 1 + 1 / peers
        fp32_bytes = 4 * self.model.entries // cluster.shards
        backward = _BACKWARD * self.compute
        return Job(self.compute, backward, all_reduce, replicas, latency, hops * latency, fp32_bytes, broadcast, turns)

    def cost(self, preset: str) -> Cost:
        """The bytes are counted on a sample of the model, and extended to the rest by the sizes of the payloads."""
        if preset == "none":
            return Cost()
        model, cluster, config, job = self.model, self.cluster, resolve_config(preset), self.job
        device = self.device or torch.device("cpu")
        sample = model.sample(_SAMPLE_ON_CPU if device.type == "cpu" else _SAMPLE_ON_GPU)
        whole, part = (estimate_cost(config, each.infos, cluster.machines) for each in (model, sample))
        saving = whole.saving * ring_bytes(1, job.ranks) / ring_bytes(1, cluster.machines)
        cost = whole._replace(saving=saving, codec=codec_seconds(preset, CODEC_SHARE * self.compute))
        if self.device is not None:
            parties = cluster.machines if sample is model else min(cluster.machines, _MOST_REHEARSED)
            seconds, sent, hops = rehearse(config, sample.infos, parties, device)
            if sample is model:  # Padding, scales and flags weigh on a small model.
                saving *= ring_bytes(model.nbytes, parties) / sent / part.saving
            # A machine's replicas divide the codec. But most of the work of local steps is each one's own outer step.
            workers = cluster.shards if config.local_steps > 1 else cluster.ranks_per_machine
            codec = seconds * model.entries / sample.entries / workers
            cost = cost._replace(saving=saving, codec=codec, hops=hops)
        return self.with_stages(config, cost)

    def with_stages(self, config: CompressionConfig, cost: Cost) -> Cost:
        """A stage of the backward pass sends whole groups, so a small model has fewer stages than would suit."""
        if config.local_steps > 1 or not cost.hops:
            return cost
        infos, cluster = self.model.infos, self.cluster
        kind = torch.device("cuda" if cluster.uses_nccl else "cpu")
        methods = {info.name: config.method for info in infos}
        groups = plan_groups(infos, methods, kind, cluster.machines, cluster.shards)
        return cost._replace(overlap=min(best_overlap(self.job, cost), len(groups)))

    def in_force(self, spec: str, cost: Cost) -> CompressionConfig | None:
        """With the delay that the link will get, which keeps more fragments in memory. None is plain training."""
        if spec == "none":
            return None
        delay = best_overlap(self.job, cost) if cost.period > 1 else None
        return dataclasses.replace(resolve_config(spec), sync_delay=delay)

    def _model_state(self, shards: int) -> float:
        if shards == 1:
            return (_TRAINING_COPIES + 1) * self.model.nbytes
        largest = max(math.prod(info.shape) * info.dtype.itemsize for info in self.model.infos)
        return _TRAINING_COPIES * self.model.nbytes / shards + min(_GATHERED_TENSORS * largest, 2 * self.model.nbytes)

    def memory(self, config: CompressionConfig | None, shards: int) -> tuple[float, float]:
        """The bytes on a card, with those of plain training, and compression's on a machine's host."""
        plain, ranks = self._model_state(shards), self.cluster.ranks_per_machine
        if self.training_bytes is not None:  # The activations stay the same on other shards.
            plain = max(plain + self.training_bytes - self._model_state(self.cluster.shards), 0)
        if config is None:
            return plain, 0
        extra = extra_memory(config, self.model.shard(shards).infos, ranks // shards, shards)
        return plain + extra.device, ranks * extra.host

    def _fits(self, config: CompressionConfig | None, shards: int) -> bool:
        card, host = self.memory(config, shards)
        return card <= USABLE * self.cluster.card_bytes and host <= USABLE * self.cluster.host_bytes

    def _remedies(self, config: CompressionConfig | None) -> Iterator[str]:
        """For the config as it is and with each setting that saves memory, the fewest shards on which it fits."""
        variants = {"": config}
        if config is not None:
            if config.local_steps > 1:
                variants["offload=true"] = dataclasses.replace(config, offload=True)
            else:
                variants["residual_dtype=bfloat16"] = dataclasses.replace(config, residual_dtype="bfloat16")
        ranks, now = self.cluster.ranks_per_machine, self.cluster.shards
        options = [shards for shards in range(now, ranks + 1) if ranks % shards == 0]
        for text, variant in variants.items():
            if shards := next((shards for shards in options if self._fits(variant, shards)), None):
                card, host = self.memory(variant, shards)
                changes = " and ".join(filter(None, [text, f"{shards} shards" * (shards != now)]))
                yield f"{changes} ({card / GB:,.1f} GB{f', and {host / GB:,.1f} GB on the host' * bool(host)})"
                options = options[: options.index(shards)]

    def _advice(self, preset: str, config: CompressionConfig | None) -> str:
        remedies = ", or with ".join(self._remedies(config))
        way_out = f"It would with {remedies}." if remedies else "It needs more shards, and so more cards in a machine."
        return f"{'Plain training' if config is None else repr(preset)} will not fit. {way_out}"

    def lines(self) -> Iterator[str]:
        job, shards = self.job, self.cluster.shards
        costs = {preset: self.cost(preset) for preset in AUTO_CHOICES}
        configs = {preset: self.in_force(preset, cost) for preset, cost in costs.items()}
        yield (
            f"  {'preset':<26}{'fewer bytes':>12}{'codec ms':>10}{'step ms':>10}{'per step':>10}{'to a loss':>11}"
            f"{'card GB':>9}{'offload: card':>15}{'host':>7}"
        )
        for preset, cost in costs.items():
            label, step = preset.replace("none", "plain DDP" if shards == 1 else "plain FSDP2"), step_seconds(job, cost)
            times = f"{1e3 * cost.codec:>10,.0f}{1e3 * step:>10,.0f}"
            speed_ups = f"{step_seconds(job, Cost()) / step:>9.2f}x{speed_up(job, preset, cost):>10.2f}x"
            card, _ = self.memory(configs[preset], shards)
            memory = f"{card / GB:>9,.1f}"
            if (config := configs[preset]) and cost.period > 1:
                card, host = self.memory(dataclasses.replace(config, offload=True), shards)
                memory += f"{card / GB:>15,.1f}{host / GB:>7,.0f}"
            yield f"  {label:<26}{cost.saving:>11,.0f}x{times}{speed_ups}{memory}"
        yield f"'To a loss' counts the steps that compression adds. 'auto' would choose {best_preset(job, costs)[0]!r}."
        yield "The times are without offload. 'host' is what offload pins on a machine, in GB."
        if self.device is None:
            yield f"There is no GPU here, so the default's codec is taken as {CODEC_SHARE:.0%} of a step."
        if self.training_bytes is None:
            yield "The memory leaves out the activations. To include them, give plain training's peak as --training-gb."
        unfit = [preset for preset, config in configs.items() if not self._fits(config, shards)]
        yield from (self._advice(preset, configs[preset]) for preset in unfit)
        if not unfit and self.cluster.card_bytes < math.inf:
            yield f"All of these fit into {USABLE:.0%} of a card of {self.cluster.card_bytes / GB:,.0f} GB."
