"""A verdict in words and as a table, for the terminal and the report alike."""

import math
import textwrap

from tabulate import tabulate
from tqdm import tqdm

from gradcomp_lightning.cli.trial.verdict import MARGIN, Row, Verdict
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.tuning.memory import extra_memory

HEADER = ["Config", "Loss", "Gap", "Noise", "Sent/step", "Memory", "Step", "Steps", "Sooner"]
LEGEND = {
    "Loss": "The training loss on the scored batches. After the first epoch, the model has seen them before.",
    "Gap": "The loss against plain DDP's, at equal steps. A gap within the noise may be chance.",
    "Memory": "What a rank needs beyond plain DDP's, estimated from the parameters' shapes.",
    "Step": "Predicted for this link, from the bytes and the computing that were measured.",
    "Steps": "To plain DDP's loss, over plain DDP's steps.",
    "Sooner": "How many times sooner than plain DDP it should reach that loss.",
}
HOPELESS = 10
"""A config that needs more than this many times plain DDP's steps gets no figure for them."""
_WIDTH = 100


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def name_of(row: Row, verdict: Verdict) -> str:
    return "plain DDP" if row is verdict.dense else row.spec


def _times(value: float) -> str:
    return "?" if math.isnan(value) else f"{value:.2f}x"


def cells(row: Row, verdict: Verdict) -> list[str]:
    """A row of the table. That of a config with trouble has only its name and the kind of trouble."""
    record, dense = row.record, verdict.dense
    if row.trouble or record is None:
        return [row.spec, row.trouble.split()[0].rstrip(":"), *[""] * (len(HEADER) - 2)]
    gap, noise = f"{row.gap:+.2g}", f"±{row.noise:.2g}"
    if dense.loss > 0:  # A share of a negative loss would mean nothing.
        gap, noise = f"{row.gap / dense.loss:+.1%}", f"±{row.noise / dense.loss:.1%}"
    extra = extra_memory(resolve_config(row.spec), record.parameters)
    memory = f"+{format_bytes(extra.device)}" + (f", host +{format_bytes(extra.host)}" if extra.host else "")
    if row is dense:
        gap = noise = memory = ""
    mark = "*" * (row.is_assumed and not math.isnan(row.steps))
    steps = f"over {HOPELESS}x" if row.steps > HOPELESS else _times(row.steps) + mark
    times = [f"{1e3 * row.step_seconds:,.{int(row.step_seconds < 0.1)}f} ms", steps, _times(row.speed_up)]
    return [name_of(row, verdict), f"{row.loss:#.4g}", gap, noise, format_bytes(record.sent_bytes), memory, *times]


def setting(verdict: Verdict) -> str:
    network, plan, record = verdict.network, verdict.plan, verdict.dense.record
    assert record is not None
    step = f"{1e3 * record.busy:,.1f} ms ({record.device})" if network.step_ms is None else f"{network.step_ms:g} ms"
    return (
        f"{network.ranks} ranks trained for {plan.steps} steps, and were scored on the next {plan.scored} batches. "
        f"Times are for {network.megabits:,g} Mbit/s, {network.latency_ms:g} ms of latency, and a step that computes "
        f"for {step}."
    )


def advice(verdict: Verdict) -> str:
    if best := verdict.best:
        more = f", if you train for {best.steps - 1:.0%} more steps" * (best.steps >= 1.01)
        return f"Use {best.spec!r}. It should reach plain DDP's loss about {best.speed_up:.1f}x sooner{more}."
    if all(math.isnan(row.speed_up) for row in verdict.rows):
        return "Keep plain DDP: the trial could not show that any of these configs trains as well."
    if any(row.speed_up > MARGIN for row in verdict.rows):
        return "Keep plain DDP for now: no config's gain is larger than its uncertainty. More --steps may settle it."
    return "Keep plain DDP: on this link, compression will not pay."


def how_to_use(spec: str) -> dict[str, str]:
    return {
        "Lightning": f"Trainer(strategy=CompressedDDPStrategy({spec!r}))",
        "Accelerate": f"enable_compression(accelerator, {spec!r})",
        "transformers": f"enable_compression(trainer, {spec!r})",
    }


def for_terminal(verdict: Verdict) -> str:
    rows = [cells(row, verdict) for row in (verdict.dense, *verdict.rows)]
    table = tabulate(rows, HEADER, disable_numparse=True, colalign=["left"] + ["right"] * (len(HEADER) - 1))
    notes = [*(f"{row.spec!r} {row.trouble}" for row in verdict.rows if row.trouble), *verdict.notes]
    parts = [textwrap.fill(setting(verdict), _WIDTH), table, "\n".join(f"{k}: {v}" for k, v in LEGEND.items())]
    parts += [*(textwrap.fill(note, _WIDTH) for note in notes), advice(verdict)]
    if verdict.best:
        parts.append("\n".join(f"  {name + ':':<14}{line}" for name, line in how_to_use(verdict.best.spec).items()))
    return "\n\n".join(parts)
