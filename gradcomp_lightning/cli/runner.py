"""What `gradcomp launch` starts as each rank: the user's script, with every Accelerator and Trainer compressed."""

import argparse
import functools
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from gradcomp_lightning.common import announce
from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.integrations.huggingface.accelerate import adapter_of
from gradcomp_lightning.integrations.huggingface.enable import enable_compression


def _after_init(module_name: str, class_name: str, action: Callable[[Any], object]) -> None:
    """Call `action` on each new instance of a class.

    We wait for the script to import its module, because scripts set variables such as HF_HOME before their imports.
    """

    def patch(module: ModuleType) -> None:
        kind = getattr(module, class_name)
        original = kind.__init__

        @functools.wraps(original)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            action(self)

        kind.__init__ = init

    wrapt.register_post_import_hook(patch, module_name)


def compress_accelerators_and_trainers() -> Callable[[], bool]:
    """Return a function that tells whether any of them has compressed a step."""
    # The adapters' own lists, which fill as models are prepared. An adapter itself would keep its models alive.
    meter_lists: list[list[Any]] = []

    def compress(accelerator: Any) -> None:
        meter_lists.append(adapter_of(accelerator).meters)

    def compressed_any_step() -> bool:
        return any(meter.steps for meters in meter_lists for meter in meters)

    _after_init(internals.ACCELERATOR_MODULE, "Accelerator", compress)
    _after_init(internals.TRAINER_MODULE, "Trainer", enable_compression)
    return compressed_any_step


def run_as_main(script: str, is_module: bool) -> None:
    """Do what `python script` or `python -m script` does, in this process."""
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def main(argv: list[str]) -> None:
    """Run a script. `argv` is `[--import MODULE]... [--module] -- SCRIPT [its arguments]`."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--import", dest="imports", action="append", default=[])
    parser.add_argument("--module", action="store_true")
    separator = argv.index("--")
    options = parser.parse_args(argv[:separator])
    sys.argv = argv[separator + 1 :]
    script = sys.argv[0]

    compressed_any_step = compress_accelerators_and_trainers()
    for name in options.imports:
        importlib.import_module(name)
    succeeded = True
    try:
        run_as_main(script, options.module)
    except BaseException as error:
        succeeded = isinstance(error, SystemExit) and not error.code
        raise
    finally:
        if succeeded and not compressed_any_step():
            announce(
                f"The launcher compressed no gradients in {script}. It reaches a model that is prepared by an "
                "Accelerator, or trained by a transformers Trainer, on two or more processes.",
                int(os.environ.get("RANK", 0)),
            )


if __name__ == "__main__":
    main(sys.argv[1:])
