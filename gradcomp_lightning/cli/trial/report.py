"""A verdict as one HTML file, which holds its plots and loads nothing."""

import base64
import io
import math
import textwrap
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gradcomp_lightning.cli.trial import text
from gradcomp_lightning.cli.trial.verdict import Row, Verdict
from gradcomp_lightning.engine import LayerStats
from gradcomp_lightning.tuning.health import WINDOW

_WORST_LAYERS = 8
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def _smoothed(losses: list[float], window: int) -> np.ndarray:
    """The mean of each step's loss and those of its neighbours."""
    values, kernel = np.array(losses), np.ones(min(window, len(losses)))
    return np.convolve(values, kernel, "same") / np.convolve(np.ones_like(values), kernel, "same")


@matplotlib.rc_context(_STYLE)
def _plot(verdict: Verdict, kind: str) -> str:
    """An SVG image as a data URL. `kind` is "steps", "gap" or "time"."""
    plan, figure = verdict.plan, Figure((7.5, 3.2 + 0.1 * len(verdict.rows)), layout="constrained")
    axes, shown = figure.subplots(), []
    assert verdict.dense.record is not None
    dense = _smoothed(verdict.dense.record.losses, window := 2 * (plan.steps // 40) + 1)
    ceiling = np.nanmax(dense) - (np.nanmin(dense) if kind == "gap" else 0)
    for index, row in enumerate([verdict.dense, *verdict.rows]):
        if row.record is None or (kind == "time" and math.isnan(row.step_seconds)):
            continue
        losses = _smoothed(row.record.losses, window)
        losses = losses - dense[: len(losses)] if kind == "gap" else losses[: plan.steps if kind == "time" else None]
        steps = np.arange(1, len(losses) + 1) * (row.step_seconds if kind == "time" else 1)
        color = f"C{index - 1}" if index else "black"
        axes.plot(steps, losses, color=color, linewidth=1.2, label=textwrap.fill(text.name_of(row, verdict), 56))
        if not row.trouble and not row.steps > text.HOPELESS:
            shown += [each for each in losses[plan.steps // 10 :] if -math.inf < each <= ceiling]
    if (spread := max(shown) - min(shown)) > 0:  # The first steps, and a spike in one run, would flatten the rest.
        axes.set_ylim(min(shown) - 0.05 * spread, max(shown) + 0.15 * spread)
    if kind == "time":
        axes.set(xlabel="Predicted seconds, on a log scale", xscale="log")
        axes.set_xlim(left=np.nanmin([row.step_seconds for row in (verdict.dense, *verdict.rows)]) * plan.steps / 20)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    else:
        axes.set(xlabel="Step", xlim=(0, plan.length))
        phases = [("cooldown", plan.cooldown_start, plan.steps, "0.95"), ("scored", plan.steps, plan.length, "0.88")]
        for label, start, end, shade in phases:
            axes.axvspan(start, end, color=shade, zorder=0)
            axes.text((start + end) / 2, 0.98, label, transform=axes.get_xaxis_transform(), ha="center", va="top")
    axes.set_ylabel("Loss less plain DDP's" if kind == "gap" else "Training loss")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _worst_layers(row: Row) -> list[tuple[str, LayerStats]]:
    """By health, and then by bytes."""
    layers = row.record.layers if row.record else {}

    def badness(name: str) -> tuple[float, float]:
        health = layers[name].health
        return -math.inf if health is None else math.inf if math.isnan(health) else health, layers[name].bytes

    return [(name, layers[name]) for name in sorted(layers, key=badness, reverse=True)[:_WORST_LAYERS]]


def render(verdict: Verdict, script: str) -> str:
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    plots = {kind: _plot(verdict, kind) for kind in ("steps", "gap", "time")}
    return template.render(
        verdict=verdict, script=script, window=WINDOW, plots=plots, text=text, worst_layers=_worst_layers
    )
