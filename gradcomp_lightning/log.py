"""The package's log. Its few lines are meant to be seen, so they go to stderr unless logging is configured."""

import logging

log = logging.getLogger("gradcomp_lightning")


def announce(message: str, rank: int = 0) -> None:
    """Say something once for all ranks. WARNING is the level that Python prints by default."""
    if rank == 0:
        log.warning("gradcomp: %s", message)
