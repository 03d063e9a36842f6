"""`help()` on every public name describes each argument and has an example, and the examples run as written."""

import doctest
import inspect
import re
from unittest import mock

import pytest

import gradcomp_lightning
from gradcomp_lightning import methods
from gradcomp_lightning.methods.base import METHODS
from tests.integrations.loops import on_launched_ranks

NEED_RANKS = {
    "ElasticSync",
    "CompressedDDPStrategy",
    "CompressedFabricStrategy",
    "CompressedModelParallelStrategy",
    "CompressedRun",
    "CompressionSync",
    "GradientProcessingCallback",
    "HybridSync",
    "LayerStats",
    "enable_compression",
    "hybrid_mesh",
    "register_compression",
}
CODEC_NAMES = sorted(set(methods.__all__) - set(gradcomp_lightning.__all__))
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.FAIL_FAST


def public(name):
    return getattr(methods if name in CODEC_NAMES else gradcomp_lightning, name)


def docstring_of(thing):
    """Unlike `inspect.getdoc`, this does not fall back on a base class."""
    return inspect.cleandoc(thing.__doc__ or "")


def section(docstring, title):
    """Return the indented lines below a heading."""
    found = re.search(rf"^{title}:\n((?: .*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return found[1] if found else ""


def parameters_of(thing):
    # A base class's `__new__(*args, **kwargs)` can hide the signature of `__init__`.
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        return list(inspect.signature(thing.__init__).parameters)[1:]
    return list(inspect.signature(thing).parameters)


def docstrings_with_examples(name):
    """Return those of a name and of the public methods and properties that it has from this package."""
    thing = public(name)
    docstrings = {name: docstring_of(thing)}
    for base in getattr(thing, "__mro__", ()):
        if base.__module__.startswith("gradcomp_lightning"):
            for attribute, member in vars(base).items():
                if not attribute.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    docstrings[f"{base.__name__}.{attribute}"] = docstring_of(member)
    return {label: docstring for label, docstring in docstrings.items() if ">>>" in docstring}


def run_examples(label, docstring):
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, label, None, None)
    report = []
    with mock.patch.dict(METHODS):  # An example may define a method.
        results = doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append)
    assert not results.failed, "".join(report)
    assert any(not example.options.get(doctest.SKIP) for example in test.examples), f"{label} skips every example"


@pytest.mark.parametrize("name", gradcomp_lightning.__all__)
def test_there_is_an_example(name):
    assert ">>>" in section(docstring_of(public(name)), "Examples?")


@pytest.mark.parametrize("name", gradcomp_lightning.__all__ + CODEC_NAMES)
def test_args_names_every_parameter(name):
    thing = public(name)
    entries = re.findall(r"^ {4}([*\w][*\w, ]*):", section(docstring_of(thing), "Args"), re.MULTILINE)
    described = re.findall(r"\w+", " ".join(entries))
    assert [parameter for parameter in parameters_of(thing) if parameter not in described] == []


@pytest.mark.parametrize("name", gradcomp_lightning.__all__ + CODEC_NAMES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in docstrings_with_examples(name).items():
        if name in NEED_RANKS:
            on_launched_ranks(lambda rank, example=example: run_examples(*example))
        else:
            run_examples(*example)


def test_a_wrong_example_fails_on_ranks():
    example = ">>> import torch.distributed as dist\n>>> dist.get_world_size()\n"
    on_launched_ranks(lambda rank: run_examples("right", example + "2"))
    with pytest.raises(AssertionError, match="Expected"):
        on_launched_ranks(lambda rank: run_examples("wrong", example + "3"))
