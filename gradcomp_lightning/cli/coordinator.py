"""`gradcomp coordinator`: the meeting point of an elastic run. It holds no weights, and may be restarted."""

import argparse
import contextlib
import functools
import signal
import sys
import time

from gradcomp_lightning.comm.elastic.coordinator import DEFAULT_TIMEOUT, Coordinator
from gradcomp_lightning.config import split_address

_say = functools.partial(print, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gradcomp coordinator", description=__doc__)
    summary = "where to listen (default: %(default)s). It has no authentication, so use a private network."
    parser.add_argument("--bind", default="127.0.0.1:29510", metavar="HOST:PORT", help=summary)
    parser.add_argument("--min-machines", type=int, default=1, metavar="N", help="with fewer, the machines wait")
    summary = "the silence after which a machine counts as gone (default: %(default)s)"
    parser.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=summary)
    return parser


def main(argv: list[str]) -> int:
    """Serve until interrupted or terminated, and return the exit status: 2 for a mistake in the settings."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.min_machines < 1 or not 1 <= args.timeout <= 30:
        parser.error("--min-machines must be at least 1, and --timeout from 1 to 30.")
    try:
        split_address(args.bind)
        coordinator = Coordinator(args.bind.strip(), args.min_machines, args.timeout, _say)
    except (ValueError, ImportError, RuntimeError) as error:
        print(f"gradcomp coordinator: cannot listen on {args.bind}: {error}", file=sys.stderr)
        return 2
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _say(f"Listening. Give each machine the setting coordinator={coordinator.address}")
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(coordinator):
        while True:
            time.sleep(1)
            coordinator.check()
    return 0
