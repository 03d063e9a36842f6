"""The `gradcomp` command."""

import argparse
import importlib
import sys

_COMMANDS = {
    "try": "see what compression does to your own script's loss and speed, on one machine",
    "launch": "`accelerate launch` with compressed gradients, for an unchanged script",
    "check": "verify the kernels and collectives on your cluster, and measure what compression would gain",
    "coordinator": "let machines join and leave a run while it trains",
}
# Each command has a module with `main(argv) -> int`, which has the command's name unless it is given here.
_MODULES = {"try": "trial.command"}


def main(argv: list[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("gradcomp", description="Gradient compression for distributed training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    return importlib.import_module(f"{__package__}.{_MODULES.get(command, command)}").main(argv[1:])
