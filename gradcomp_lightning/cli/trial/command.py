"""`gradcomp try`: what compression does to an unchanged script's loss and speed, found on one machine."""

import argparse
import importlib
import math
import os
import pathlib
import signal
import sys
from multiprocessing import resource_tracker
from unittest import mock

from gradcomp_lightning.cli.trial import landlock
from gradcomp_lightning.cli.trial.plan import Script
from gradcomp_lightning.cli.trial.runs import RunError
from gradcomp_lightning.cli.trial.verdict import Network, judge

try:
    from gradcomp_lightning.cli.trial import report, schedule, text
except ModuleNotFoundError as error:
    sys.exit(f"gradcomp try needs the extra 'try' ({error}): pip install jinja2 matplotlib tabulate tqdm")

_UPLOADS = (
    "gradcomp try: The script's files go to a scratch folder, but what it uploads or deletes with a network client of "
    "its own, such as boto3, is real."
)
_UNCONFINED = (
    "gradcomp try: This system has no Landlock (Linux 5.19 or later). The script's own writes are still redirected, "
    "but those of other programs that it starts, and of compiled libraries such as HDF5, will be real."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gradcomp try",
        usage="%(prog)s [flags] script [its arguments]",
        description="Run a Lightning, Accelerate or transformers script briefly on this machine, uncompressed and with "
        "each config, and recommend one for your link. The script's files, logs and pushes to the Hub are discarded.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--ranks", type=int, default=2, help="one for each machine of your cluster (default: 2)")
    add("--megabits", type=float, default=1000, help="each machine's bandwidth, in Mbit/s (default: 1000)")
    add("--latency-ms", type=float, default=1, help="of one hop, as `gradcomp check` prints it (default: 1)")
    add("--step-ms", type=float, help="a step on one device of your cluster (default: as measured here)")
    add("--steps", type=int, default=200, help="the training steps of each run (default: 200)")
    summary = "default: the presets, and the script's own config"
    add("--configs", nargs="+", action="extend", metavar="SPEC", help=summary)
    add("--report", type=pathlib.Path, default="gradcomp-try.html", metavar="FILE", help="default: %(default)s")
    summary = "a folder in which the script's writes are real, such as a cache of its data"
    add("--writable", action="append", default=[], metavar="FOLDER", help=summary)
    summary = "a module that defines a compression method of your own"
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)
    add("-m", "--module", action="store_true", help="the script is a module, as for `python -m`")
    add("script", nargs=argparse.REMAINDER, help="your training script, and its arguments")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """The script's name ends the list of `--configs`, which argparse cannot know."""
    parser = _parser()
    end = next((index for index, word in enumerate(argv) if word.endswith(".py") or word == "--"), len(argv))
    options = parser.parse_args(argv[:end])
    options.script += argv[end:]
    if options.script[:1] == ["--"]:
        del options.script[0]
    if not options.script:
        parser.error("name a script. After --configs, put -- before one whose name does not end in .py")
    return options


def _check(options: argparse.Namespace) -> None:
    """Find the mistakes that can be found before the first run."""
    least = {"ranks": 2, "steps": schedule.FEWEST_STEPS, "megabits": 0.001, "latency_ms": 0, "step_ms": 0.001}
    for name, bound in least.items():
        if (value := getattr(options, name)) is not None and not bound <= value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {bound}, not {value}.")
    if not options.module and not os.path.exists(options.script[0]):
        raise ValueError(f"There is no script {options.script[0]!r}.")
    if options.report.is_dir() or not os.access(options.report.absolute().parent, os.W_OK):
        raise ValueError(f"The report cannot be written to {str(options.report)!r}. Name another file with --report.")
    sys.path.append(os.getcwd())
    for name in options.imports:
        importlib.import_module(name)
    for spec in options.configs or ():
        schedule.check_spec(spec)


def main(argv: list[str]) -> int:
    """Return the exit status: 1 if the script fails without compression, and 2 for a mistake in the flags."""
    options = _parse(argv)
    try:
        _check(options)
    except (ValueError, ImportError) as error:
        print(f"gradcomp try: {error}", file=sys.stderr)
        return 2
    if late := {word.partition("=")[0] for word in options.script} & {"--megabits", "--latency-ms", "--configs"}:
        print(f"gradcomp try: {min(late)} stands after the script's name, so it goes to the script.", file=sys.stderr)
    print(_UPLOADS, file=sys.stderr)
    if not landlock.is_available():
        print(_UNCONFINED, file=sys.stderr)
    writable = [os.path.abspath(folder) for folder in options.writable]
    script = Script(options.script, options.ranks, options.module, options.imports, writable)
    network = Network(options.ranks, options.megabits, options.latency_ms, options.step_ms)
    # Ranks are killed, and Python's tracker frees their semaphores. It need not warn of that below our table.
    with mock.patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
        resource_tracker.ensure_running()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runs = schedule.run_trial(script, options.configs, options.steps, network)
    except RunError as error:
        print(f"{error.output}\n\ngradcomp try: The run without compression failed. {error}".lstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    verdict = judge(runs, network)
    print(text.for_terminal(verdict), flush=True)
    options.report.write_text(report.render(verdict, options.script[0]), "utf-8", errors="replace")
    print(f"\nThe curves and the worst layers are in {options.report}.")
    return 0
