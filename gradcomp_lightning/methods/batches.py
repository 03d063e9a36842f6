"""Finding neighbours that can be worked on as one batch."""

import itertools
from collections.abc import Sequence


def equal_runs(keys: Sequence[object]) -> list[range]:
    """The index ranges over which `keys` stays the same."""
    lengths = [len(list(run)) for _, run in itertools.groupby(keys)]
    return [range(end - length, end) for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)]
