"""Tells writing from learning: whatever changes a parameter outside an optimizer's step is a write."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.fingerprints import sample, words
from gradcomp_lightning.torch_compat import local_data, version_of

# A checksum of all entries tells whether a parameter was written, and this many tell by how much.
_SAMPLED = 64
# In units of the parameter's norm.
_ROUNDING, _LARGE = 1e-6, 0.25


class Write(enum.IntEnum):
    """The size of a write. The values are stored in checkpoints."""

    ROUNDING = 1
    """What a change leaves behind that was undone by arithmetic."""
    SMALL = 2
    LARGE = 3


class Fingerprint(NamedTuple):
    """What we keep of a parameter, to tell later whether it has changed."""

    checksum: Tensor
    sample: Tensor


class Change(NamedTuple):
    """What a write has done to a parameter, as far as a sample shows."""

    size: Write
    decay: float = 1.0
    """The factor, if it has only shrunk all entries alike, as weight decay does."""


class _Scan:
    """A comparison of samples, on its way to the host. `flags` tell which parameters' checksums differ, if known."""

    def __init__(self, before: Mapping[str, Tensor], now: Sequence[Tensor], flags: Tensor | None = None) -> None:
        self._sizes = {name: len(each) for name, each in before.items()}
        self._flags = None if flags is None else HostCopy(flags)
        self._samples = HostCopy(torch.cat([*before.values(), *now]).float().view(2, -1))

    def changes(self) -> dict[str, Change]:
        flags, pair = self._flags.get() if self._flags else [False] * len(self._sizes), self._samples.tensor()
        if not any(flags) and _same_bits(*pair):
            return {}
        samples = zip(self._sizes, pair.split(list(self._sizes.values()), dim=1), flags, strict=True)
        # A checksum is blind to the order of the entries.
        changes = {name: _change(*pair) for name, pair, flag in samples if flag or not _same_bits(*pair)}
        # Rounding changes few entries, so some samples miss it. Otherwise a write that no sample shows is a small one.
        sizes = {change.size for change in changes.values() if change}
        unseen = Change(Write.ROUNDING if sizes == {Write.ROUNDING} else Write.SMALL)
        return {name: change or unseen for name, change in changes.items()}


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


def _change(before: Tensor, after: Tensor) -> Change | None:
    distance, norm = float((after - before).norm()), float(before.norm())
    if distance == 0:
        return None
    if distance <= _ROUNDING * norm:
        return Change(Write.ROUNDING)
    if not distance <= _LARGE * norm:
        return Change(Write.LARGE)
    factor = 1 - distance / norm
    return Change(Write.SMALL, factor if after.sub(before, alpha=factor).norm() <= _ROUNDING * norm else 1.0)


class WriteDetector:
    """Compares the parameters with what training left in them.

    Until `watch` is called it sees no writes, since a loop with no optimizer learns by writing.
    """

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self._parameters = parameters
        self._device = device
        self.fingerprints: dict[str, Fingerprint] = {}
        self._versions: dict[str, int] = {}
        self._views: dict[str, tuple[Tensor, Tensor]] = {}
        self._scan: _Scan | None = None
        self._sample_scans: list[_Scan] = []
        self._updating: set[str] = set()
        """The parameters whose update has begun. An optimizer may go on to call others."""

    def _take(self, names: Collection[str]) -> dict[str, Fingerprint]:
        all_words, samples = zip(*map(self._views_of, names), strict=True)
        sums = [each.sum().to(self._device) for each in all_words]
        copies = torch.cat([each.to(self._device) for each in samples]).float().split([s.shape[0] for s in samples])
        return dict(zip(names, map(Fingerprint, sums, copies), strict=True))

    def _views_of(self, name: str) -> tuple[Tensor, Tensor]:
        """Making the views costs a small parameter more than reading it, so they are kept while its memory stays."""
        local = local_data(self._parameters[name])
        views = self._views.get(name)
        if views is None or not views[0].data_ptr() == views[1].data_ptr() == local.data_ptr():
            views = self._views[name] = words(local), sample(local, _SAMPLED)
        return views

    def watch(self) -> None:
        if not self.fingerprints:
            self.fingerprints = self._take(self._parameters)

    def accept(self, names: Collection[str]) -> None:
        """What these parameters hold now is no write."""
        self._updating.difference_update(names)
        if self.fingerprints and names:
            self.fingerprints.update(self._take(names))
            self._versions.update({name: version_of(self._parameters[name]) for name in names})

    def _compare(self, names: Collection[str]) -> _Scan:
        old, new = [self.fingerprints[name] for name in names], self._take(names).values()
        flags = torch.stack([f.checksum for f in old]) != torch.stack([f.checksum for f in new])
        return _Scan({name: f.sample for name, f in zip(names, old, strict=True)}, [f.sample for f in new], flags)

    def scan(self, names: Collection[str]) -> dict[str, Change]:
        """The writes to these parameters. The host waits for them."""
        return self._compare(names).changes() if self.fingerprints and names else {}

    def start_scan(self) -> None:
        """Before a forward pass: look at all parameters, without making the host wait."""
        if self.fingerprints:
            self._scan = self._compare(self._parameters)
            self._versions = {name: version_of(parameter) for name, parameter in self._parameters.items()}

    def touched(self, names: Iterable[str]) -> list[str]:
        """Those for which autograd has counted a change in place since `start_scan`. It is blind to `.data`."""
        versions = self._versions
        return [name for name in names if name in versions and versions[name] != version_of(self._parameters[name])]

    def finish_scan(self, names: Iterable[str]) -> dict[str, Change]:
        """What `start_scan` found, and the writes to those of `names` that were touched since."""
        scan, self._scan = self._scan, None
        touched = self.touched(names)
        writes = (scan.changes() if scan else {}) | self.scan(touched)
        self._versions.update({name: version_of(self._parameters[name]) for name in touched})
        return writes

    def start_sample_scan(self, names: Collection[str]) -> None:
        """Before an update, which would hide it: look for a write through `.data` since the forward pass."""
        names = [name for name in names if name not in self._updating]
        self._updating.update(names)
        if self.fingerprints and names:
            before = {name: self.fingerprints[name].sample for name in names}
            self._sample_scans.append(_Scan(before, [self._views_of(name)[1].to(self._device) for name in names]))

    def finish_sample_scans(self) -> dict[str, Change]:
        scans, self._sample_scans = self._sample_scans, []
        return {name: change for scan in scans for name, change in scan.changes().items()}

    def cancel_scan(self) -> None:
        self._scan = None

    def release(self) -> None:
        """Stop keeping the parameters' memory alive."""
        self._views.clear()


def rests_on_a_bound(weight: Tensor) -> bool:
    """Whether several entries share its lowest or highest value, as after a clamp. The host waits."""
    by_chance = 1 if weight.itemsize >= 4 else max(weight.numel() // 100, 1)
    return weight.numel() > 1 and any(int((weight == bound).sum()) > by_chance for bound in weight.aminmax())
