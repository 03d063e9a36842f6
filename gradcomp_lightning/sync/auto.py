"""Picks a preset from what was measured."""

from gradcomp_lightning.sync.payoff import Timing

# Each preset's saving in bytes on two ranks, lightest first.
_SAVINGS = {"fast-link": 150, "slow-link": 600, "very-slow-link": 1200}
# Compression costs a few percent more steps and its own arithmetic, so a shorter wait than this is left alone.
_TOLERATED_WAIT = 0.25
# Transfers hide behind computing while they take at most this share of it.
_HIDDEN = 0.5


def choose_preset(timing: Timing, fan_out: float) -> tuple[str, str]:
    """A preset's name and the reason. `fan_out` is a payload's traffic over that of an all-reduce of its size."""
    if timing.dense_wait < _TOLERATED_WAIT * timing.compute:
        return "none", "That is too little to win back."
    for name, saving in _SAVINGS.items():
        if timing.all_reduce * fan_out / saving < _HIDDEN * timing.compute:
            return name, "This is the lightest preset whose transfers hide behind the computing."
    return name, "No preset hides its transfers entirely; this one sends least."
