"""Exchanges of Python objects between all ranks, for checkpoints and checks. No training step uses them.

The first functions are collectives of the default process group. The rest goes through that group's key-value
store, so it also serves where a rank may be absent or the backend may be broken.
"""

import contextlib
import json
import pickle
import time
from collections import Counter
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch.distributed as dist

# NCCL stages all that it gathers on rank 0's GPU, so one call of `dist.gather_object` carries at most this much.
_STAGED_BYTES = 2**24
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.1
_uses_of_key: Counter[str] = Counter()
_run_id = 0


def all_gather_object(value: Any) -> list[Any]:
    """Return every rank's `value`, in the order of the ranks. Without a process group, this process is the only one."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def broadcast_object(value: Any, source: int) -> Any:
    """Return the `value` of rank `source`."""
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values, source)
    return values[0]


def new_id() -> int:
    """Return a number that is equal on all ranks and, going by rank 0's clock, higher than earlier ones."""
    return broadcast_object(time.time_ns(), 0)


def begin_run() -> None:
    """Take a new `run_id`, because training starts or resumes, and may reach steps that were saved before."""
    global _run_id
    _run_id = new_id()


def run_id() -> int:
    """Return the id that the ranks last agreed on, or 0 if they have none. It needs no other rank."""
    return _run_id if dist.is_initialized() else 0


def send_file(file: IO[bytes] | None, source: int, receivers: list[int]) -> None:
    """Read `file` on rank `source`, and write to it on `receivers`.

    All ranks meet after each chunk, so the group's timeout applies to a chunk, and a failure is raised on all.
    """
    rank = dist.get_rank()
    while True:
        chunk = [file.read(_STAGED_BYTES) if file and rank == source else b""]
        if not broadcast_object(len(chunk[0]), source):
            return
        for receiver in receivers:
            failure = None
            if rank == source:
                dist.send_object_list(chunk, receiver)
            elif file and rank == receiver:
                dist.recv_object_list(chunk, source)
                try:
                    file.write(chunk[0])
                except OSError as error:
                    failure = f"Rank {rank} cannot write what rank {source} has sent: {error}"
            raise_on_all_ranks(OSError, failure)


def gather_object(value: Any) -> list[Any] | None:
    """Return every rank's `value` on rank 0, and None on the others. Large values travel in chunks."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    world_size, is_receiver = dist.get_world_size(), dist.get_rank() == 0
    pickled = pickle.dumps(value)
    longest = max(all_gather_object(len(pickled)))
    chunk_bytes = _STAGED_BYTES // world_size
    received = [bytearray() for _ in range(world_size)]
    for start in range(0, longest, chunk_bytes):
        chunks = [b""] * world_size
        dist.gather_object(pickled[start : start + chunk_bytes], chunks if is_receiver else None)
        for buffer, chunk in zip(received, chunks, strict=True):
            buffer += chunk
    return [pickle.loads(buffer) for buffer in received] if is_receiver else None


def raise_on_all_ranks(kind: type[Exception], failure: str | None) -> None:
    """If any rank passes a `failure`, raise the first such message on every rank, so that none is left waiting."""
    for message in all_gather_object(failure):
        if message is not None:
            raise kind(message)


def _store_and_fresh_key(key: str) -> tuple[dist.Store, str]:
    """A store keeps its entries, so each use of a key gets a number, lest it read those of the use before."""
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError("The default process group is not initialized.")
    _uses_of_key[key] += 1
    return world.get_group_store(), f"gradcomp/{key}/{_uses_of_key[key]}"


def all_gather_through_store(key: str, text: str) -> list[str]:
    """Return every rank's `text`, in the order of the ranks. All must call it with the same `key`, which may recur."""
    store, key = _store_and_fresh_key(key)
    store.set(f"{key}/{dist.get_rank()}", text)
    return [store.get(f"{key}/{rank}").decode() for rank in range(dist.get_world_size())]


class Arrival(NamedTuple):
    """A rank at a `MeetingPoint`."""

    step: int
    place: str
    note: Any


class _Board:
    """All that the ranks know of a `MeetingPoint`. It is one value in the store, so each change to it is atomic."""

    def __init__(self, text: str, size: int) -> None:
        values = json.loads(text) if text else {}
        self.waiting: list[Any] = values.get("waiting", [None] * size)
        """Each rank's `Arrival`, while it waits."""
        self.meetings: int = values.get("meetings", 0)
        self.last_meeting: list[Any] = values.get("last_meeting", [])
        self.gave_up: dict[str, list[int | None]] = values.get("gave_up", {})
        """For each place, the last step at which each rank has left it without meeting all others there."""
        self.posts: list[Any] = values.get("posts", [None] * size)
        self.closed: bool = values.get("closed", False)

    def give_up(self, rank: int) -> None:
        (step, place, _), self.waiting[rank] = self.waiting[rank], None
        self.gave_up.setdefault(place, [None] * len(self.waiting))[rank] = step

    def hold_meeting(self) -> None:
        self.meetings, self.last_meeting = self.meetings + 1, list(self.waiting)
        if len({place for _, place, _ in self.waiting}) > 1:  # One may yet come to the place that another now leaves.
            for rank in range(len(self.waiting)):
                self.give_up(rank)
        self.waiting = [None] * len(self.waiting)

    def others_gave_up(self, rank: int, step: int, place: str) -> list[bool]:
        steps = self.gave_up.get(place, [None] * len(self.waiting))
        return [at == step for other, at in enumerate(steps) if other != rank]


class MeetingPoint:
    """Where the ranks find out whether all of them are free for a collective. All must create theirs in one order.

    They meet if all wait at the same step, at whatever place. Coming and giving up are each a `compare_set` of one
    value, so either every rank learns of a meeting or none does.
    """

    def __init__(self, name: str) -> None:
        _, self._key = _store_and_fresh_key(name)
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    def _update(self, change: Callable[[_Board], None] = lambda board: None) -> _Board:
        """Return the board after `change`. Without a store to reach, it is a closed one."""
        # The store is not kept, because that would keep its port open after the group is destroyed.
        if (world := dist.group.WORLD) is not None:
            with contextlib.suppress(dist.DistError):
                store = world.get_group_store()
                text = store.compare_set(self._key, "", "{}").decode()
                while True:
                    board = _Board(text, self._size)
                    change(board)
                    changed = json.dumps(vars(board))
                    if changed == text or (text := store.compare_set(self._key, text, changed).decode()) == changed:
                        return board
        return _Board('{"closed": true}', self._size)

    def meet(self, step: int, place: str, patience: float, grace: float = 0.0, note: Any = None) -> list[Arrival]:
        """Wait for all ranks. It ends early if one has left for good, or waits at a later step.

        Args:
            step: The training step.
            place: The name of the call that this rank is in.
            patience: The most seconds to wait. The store's timeout also bounds it.
            grace: The same, once another rank has given up at this place and step. With 0 there is no meeting then.
            note: JSON data for the other ranks.

        Returns:
            Every rank's arrival, or nothing if they did not meet.
        """
        if dist.group.WORLD is None:
            return []
        start, rank = time.monotonic(), self._rank
        timeout = dist.group.WORLD.get_group_store().timeout  # type: ignore[attr-defined]
        patience = min(patience, timeout.total_seconds())
        earlier_meetings: int | None = None
        seen = 0

        def attend(board: _Board) -> None:
            nonlocal seen
            seen = board.meetings
            if earlier_meetings is not None and board.meetings > earlier_meetings:
                return
            late = any(board.others_gave_up(rank, step, place))
            board.waiting[rank] = Arrival(step, place, note)
            steps = [arrival[0] for arrival in board.waiting if arrival]
            hopeless = board.closed or max(steps) > step or (late and not grace)
            if not hopeless and steps == [step] * self._size:
                board.hold_meeting()
            elif hopeless or time.monotonic() - start >= (min(patience, grace) if late else patience):
                board.give_up(rank)

        while True:
            board = self._update(attend)
            earlier_meetings = seen if earlier_meetings is None else earlier_meetings
            if board.meetings > earlier_meetings:
                return [Arrival(*arrival) for arrival in board.last_meeting]
            if board.waiting[rank] is None:
                return []
            time.sleep(min(max((time.monotonic() - start) / 10, _SHORTEST_POLL), _LONGEST_POLL))

    def all_gave_up(self, step: int, place: str) -> bool:
        """Return whether all other ranks came to `place` at `step`, and have not waited there in vain since."""
        return all(self._update().others_gave_up(self._rank, step, place))

    def post(self, note: Any) -> list[Any]:
        """Leave JSON data for the others, and return each rank's latest, or None for it. It waits for nobody."""

        def write(board: _Board) -> None:
            board.posts[self._rank] = note

        return self._update(write).posts

    def leave(self) -> None:
        """Tell the others that this rank will never come again."""
        self._update(lambda board: setattr(board, "closed", True))
