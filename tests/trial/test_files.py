"""Under the overlay a script sees what it would see on a real disk, and the real disk does not change."""

import contextlib
import glob
import gzip
import io
import logging
import multiprocessing
import os
import pathlib
import shutil
import sqlite3
import tarfile
import tempfile
import traceback
from multiprocessing.connection import wait

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

from gradcomp_lightning.cli.trial.files import Overlay

Path = pathlib.Path


def rotate_checkpoints():
    os.makedirs("out/step-2/deep", exist_ok=True)
    torch.save(torch.ones(2), "out/step-2/model.pt")
    shutil.rmtree(sorted(glob.glob("out/step-*"))[0])
    return torch.load("out/step-2/model.pt", mmap=True).tolist()


def start_afresh():
    shutil.rmtree("out")
    os.mkdir("out")
    Path("out/log.txt").write_text("new")


def append_to_a_log():
    logging.FileHandler("out/log.txt").emit(logging.makeLogRecord({"msg": "more"}))
    with open("latest/model.pt", "r+") as file:
        file.write("X")


def save_atomically():
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("new")
    os.replace(file.name, "out/step-1/model.pt")
    with tempfile.TemporaryFile(dir="out"), tempfile.TemporaryDirectory(dir="out") as folder:
        Path(folder, "x").touch()


def keep_a_backup():
    os.rename("out/step-1", "out/old")
    shutil.copytree("out/old", "backup")
    shutil.move("out/log.txt", "backup")
    os.chmod("data.txt", 0o644)
    Path("data.txt").touch()


def move_a_link():
    os.remove("latest")
    os.symlink("out/log.txt", "latest")
    with open("latest", "a") as file:
        file.write("more")
    os.symlink("step-1", "out/best")
    Path("out/best/../best/model.pt").write_text("new")
    return os.readlink("out/best"), os.listdir("out/best")


def use_libraries():
    safetensors.torch.save_file({"x": torch.ones(2)}, "out/log.txt")
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("out/step-1/model.pt")
    np.save("out/array.npy", np.ones(2))
    with sqlite3.connect("runs.db") as database:
        database.execute("insert into runs values (2)")
    with gzip.open("a.gz", "wt") as file, tarfile.open("a.tar", "w") as archive:
        file.write("x")
        archive.add("data.txt")
    for name in ("a.gz", "a.tar"):
        os.unlink(name)
    return safetensors.torch.load_file("out/log.txt")["x"].tolist(), np.load("out/array.npy").tolist()


def work_in_a_new_folder():
    os.makedirs("outputs/today")
    with contextlib.chdir("outputs/today"):
        Path("copy.txt").write_text(Path("../../data.txt").read_text())
        Path("../../data.txt").write_text("new")
        Path("../../out/empty").mkdir()
    os.removedirs("out/empty")


def list_folders():
    Path("out/new").mkdir()
    Path("out/new/x").touch()
    found = [sorted(map(str, Path(name).rglob("*"))) for name in ("latest", "out", "out/new")]
    with open("latest/model.pt") as file:
        return found, sorted(entry.path for entry in os.scandir("out")), file.name


def remove_in_another_process():
    (process := multiprocessing.get_context("fork").Process(target=shutil.rmtree, args=["out"])).start()
    process.join()


def make_mistakes():
    errors = []
    for mistake in (lambda: open("no/x", "w"), lambda: open("data.txt", "x"), lambda: os.mkdir("out")):  # noqa: SIM115
        with pytest.raises(OSError) as error:
            mistake()
        errors.append(error.type)
    return errors


def disk():
    """All that is below the working directory."""
    paths = [os.path.join(folder, name) for folder, *names in os.walk(".") for name in sum(names, [])]  # noqa: RUF017
    return {path: Path(path).read_bytes() if os.path.isfile(path) else None for path in paths}


def in_a_project(folder, function, overlay=None):
    """Run `function` in a child. Return its result and its view of the disk, and whether the real disk has changed."""
    (folder / "out/step-1").mkdir(parents=True)
    for name in ("out/step-1/model.pt", "out/log.txt", "data.txt"):
        (folder / name).write_text(name)
    (folder / "latest").symlink_to("out/step-1")
    with sqlite3.connect(folder / "runs.db") as database:
        database.execute("create table runs (id)")
    context = multiprocessing.get_context("fork")
    receiver, results = context.Pipe(duplex=False)

    def child():
        try:
            if overlay:
                overlay.install()
            results.send((function(), disk()))
        except BaseException:
            results.send(traceback.format_exc())

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        before = disk()
        (process := context.Process(target=child)).start()
        assert wait([receiver, process.sentinel]) and receiver.poll(), "The child has crashed."
        result = receiver.recv()
        process.join()
        assert not isinstance(result, str), result
        return result, disk() != before


HABITS = [rotate_checkpoints, start_afresh, append_to_a_log, save_atomically, keep_a_backup, move_a_link, use_libraries]
HABITS += [work_in_a_new_folder, list_folders, remove_in_another_process]


@pytest.mark.parametrize("habit", [*HABITS, make_mistakes])
def test_a_script_sees_its_writes_and_the_real_files_do_not(tmp_path, habit):
    expected, changed = in_a_project(tmp_path / "plain", habit)
    assert changed == (habit in HABITS)
    assert in_a_project(tmp_path / "guarded", habit, Overlay(str(tmp_path / "copies"), [])) == (expected, False)


def test_a_file_is_whole_while_another_rank_is_copying_it(tmp_path, monkeypatch):
    (data := tmp_path / "tokens.bin").write_bytes(b"all tokens")
    first, second = (Overlay(str(tmp_path / "copies"), []) for _ in range(2))

    def interrupted_copy(source, target, **_):
        monkeypatch.undo()
        Path(target).write_bytes(b"all")
        with open(second.changes(data), "ab+") as file:
            file.write(b" and more")
        with open(target, "ab") as file:
            file.write(b" tokens")

    monkeypatch.setattr(shutil, "copy2", interrupted_copy)
    assert Path(first.changes(data)).read_bytes() == b"all tokens and more"


def test_a_write_that_cannot_be_redirected_is_refused(tmp_path):
    def write():
        for way in (lambda: io.FileIO("data.txt", "w"), lambda: os.link("data.txt", "other.txt")):
            with pytest.raises(PermissionError, match="--writable"):
                way()

    assert not in_a_project(tmp_path / "project", write, Overlay(str(tmp_path / "copies"), []))[1]
