"""The check on the version of anything stored."""


def require_version(what: str, found: object, ours: int) -> None:
    if found != ours:
        raise ValueError(
            f"{what} has format version {found!r}, and this release of gradcomp-lightning reads version {ours}. "
            "A higher version needs a newer release."
        )
