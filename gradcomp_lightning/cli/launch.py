"""`gradcomp launch`: `accelerate launch` with compressed gradients, for an unchanged script."""

import argparse
import importlib
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from typing import Any

import torch
import yaml
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from gradcomp_lightning.common import announce
from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.integrations.huggingface.accelerate import check_distributed_type
from gradcomp_lightning.processing import GradientProcessor
from gradcomp_lightning.spec import COMPRESSION, PROCESSING, VARIABLE, read_environment

try:
    from gradcomp_lightning.cli.launch_config import check_compression, read_config
except ModuleNotFoundError as error:
    sys.exit(f"gradcomp launch needs Accelerate ({error}): pip install accelerate")

_DISTRIBUTED_TYPE_BY_FLAG = {
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "tpu": "XLA",
}


def _parser() -> argparse.ArgumentParser:
    parser = internals.launch_parser()
    parser.prog = "gradcomp launch"
    parser.description = __doc__
    parser.formatter_class = argparse.HelpFormatter
    parser.usage = "%(prog)s [--config_file FILE] [--compression SPEC] [other flags] script [its arguments]"
    parser.add_argument("--compression", metavar="SPEC", help="A spec string, which replaces the config file's.")
    summary = "Join an elastic run as one machine. Unless another is given, the spec is then slow-link."
    parser.add_argument("--coordinator", metavar="HOST:PORT", help=summary)
    summary = "A module that defines a compression method of your own. The launcher and every rank import it."
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)
    return parser


def _read_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return Accelerate's settings and our sections. A flag beats the file, which beats the environment."""
    path = args.config_file
    if path is None and not args.cpu and os.path.isfile(internals.default_config_file()):
        path = internals.default_config_file()
    settings: dict[str, Any] = {}
    sections: dict[str, Any] = {COMPRESSION: "slow-link" if args.coordinator else "default", **read_environment()}
    if path is not None:
        settings, sections_in_file = read_config(pathlib.Path(path))
        sections.update(sections_in_file)
    if args.compression is not None:
        sections[COMPRESSION] = args.compression
    if args.coordinator is not None:
        sections[COMPRESSION] = {"method": sections[COMPRESSION], "coordinator": args.coordinator}
    return settings, sections


def _check_distributed_types(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    types = [kind for flag, kind in _DISTRIBUTED_TYPE_BY_FLAG.items() if getattr(args, flag)]
    if not types and not args.multi_gpu and not args.cpu:
        types = [settings.get("distributed_type", "NO")]
    fsdp_settings = settings.get("fsdp_config") or {}
    for kind in types:
        is_fsdp2 = kind == "FSDP" and str(fsdp_settings.get("fsdp_version", args.fsdp_version)) == "2"
        if not is_fsdp2:
            check_distributed_type(kind)


def _check(args: argparse.Namespace, settings: dict[str, Any], sections: dict[str, Any]) -> None:
    """Find the mistakes that can be found before any rank starts."""
    _check_distributed_types(args, settings)
    if not args.module and not args.no_python and not os.path.exists(args.training_script):
        raise ValueError(f"There is no script {args.training_script!r}.")
    sys.path.append(os.getcwd())
    for name in args.imports:
        importlib.import_module(name)
    unknown_methods = check_compression(sections[COMPRESSION])
    GradientProcessor(sections.get(PROCESSING))
    for name in unknown_methods:
        announce(f"{name!r} is no built-in compression method, so the script must define it. The ranks will check.")


def _arrange_cpu_ranks(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    """Accelerate starts one CPU process unless it has mpirun. Its launcher for GPUs starts any number, so use that."""
    processes = args.num_processes or settings.get("num_processes", 1)
    multi_cpu_in_file = settings.get("distributed_type") == "MULTI_CPU" and not args.multi_gpu
    asked_for_cpu = args.cpu or settings.get("use_cpu") or multi_cpu_in_file
    has_only_cpu = not settings and processes > 1 and not torch.accelerator.is_available()
    if not asked_for_cpu and not has_only_cpu:
        return
    os.environ["ACCELERATE_USE_CPU"] = "true"
    settings.update(distributed_type="MULTI_CPU", use_cpu=True, num_processes=processes)
    uses_mpirun = args.mpirun_hostfile or settings.get("mpirun_config")
    if processes > 1 and not uses_mpirun:
        args.cpu = False
        args.multi_gpu = True
        args.gpu_ids = "all"


def _run_through_runner(args: argparse.Namespace) -> None:
    if args.no_python:
        announce("With --no_python, nothing is compressed unless the program calls enable_compression().")
        return
    options = [f"--import={name}" for name in args.imports]
    if args.module:
        options.append("--module")
    args.training_script_args = [*options, "--", args.training_script, *args.training_script_args]
    args.training_script = f"{__package__}.runner"
    args.module = True


def _launch(args: argparse.Namespace) -> int:
    """Run the ranks, and return the exit status of the one that failed first, or 0."""
    try:
        internals.launch(args)
    except SignalException as error:  # The ranks have ended by now. Accelerate 1.10 lets this through.
        return 128 + error.sigval
    except (ChildFailedError, subprocess.CalledProcessError, SystemExit) as error:
        # With --debug, Accelerate turns any failure into status 1.
        failure = error.__context__ if isinstance(error, SystemExit) else error
        if isinstance(failure, ChildFailedError):
            failed_ranks = sorted(failure.failures.values(), key=lambda rank: rank.timestamp)
            return _exit_status([rank.exitcode for rank in failed_ranks])
        if isinstance(failure, subprocess.CalledProcessError):
            return _exit_status([failure.returncode])
        raise
    return 0


def _exit_status(codes: list[int]) -> int:
    """Return the shell's status for the cause among the failed ranks' codes, which are negative for a signal."""
    # Once a rank has failed, the others lose their connection, which gives status 1, or are terminated.
    code = min(codes, key=lambda code: (code == -signal.SIGTERM, code == 1))
    return code if code > 0 else 128 - code


def main(argv: list[str]) -> int:
    """Check the settings, run the ranks, and return the exit status: 2 for a mistake in the settings."""
    args = _parser().parse_args(argv)
    try:
        settings, sections = _read_settings(args)
        _check(args, settings, sections)
    except (ValueError, OSError, ImportError) as error:
        print(f"gradcomp launch: {error}", file=sys.stderr)
        return 2
    os.environ[VARIABLE] = yaml.safe_dump(sections, default_flow_style=True, sort_keys=False, width=sys.maxsize).strip()
    _arrange_cpu_ranks(args, settings)
    _run_through_runner(args)
    args.quiet = False  # Quiet, Accelerate loses a single process's exit status.
    with tempfile.TemporaryDirectory() as folder:
        if settings:  # Accelerate rejects a file with our sections, so it gets a copy without them.
            args.config_file = os.path.join(folder, "accelerate.yaml")
            pathlib.Path(args.config_file).write_text(yaml.safe_dump(settings))
        return _launch(args)
