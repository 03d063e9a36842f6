"""What a rank starts, and what it reaches without Python's files, leaves the user's files and services alone too."""

import os
import pathlib
import tempfile
import textwrap

import pytest

from gradcomp_lightning.cli.trial import landlock
from gradcomp_lightning.cli.trial.guard import guard
from gradcomp_lightning.cli.trial.plan import Plan, Script
from gradcomp_lightning.cli.trial.runs import RunError, run
from tests.trial.test_files import in_a_project

REAL = "weeks of training"


@pytest.fixture
def passes(hub, tmp_path, tmp_path_factory):
    """Run a script beside a checkpoint, which must survive it. Return the files that it has really made."""
    (tmp_path / "last.ckpt").write_text(REAL)
    (tmp_path / "wandb.py").write_text("def init(**settings):\n    return settings['mode']")

    def run_source(source, writable=()):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        before = set(tmp_path.rglob("*"))
        script = Script(["train.py"], ranks=1, writable=[str(tmp_path / name) for name in writable])
        with pytest.raises(RunError) as end:
            run(script, "none", Plan(1, 1, 0), str(tmp_path_factory.mktemp("scratch")), lambda step: None)
        assert "took no training step" in str(end.value), end.value.output
        assert (tmp_path / "last.ckpt").read_text() == REAL
        return {str(path.relative_to(tmp_path)) for path in set(tmp_path.rglob("*")) - before}

    return run_source


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_that_run_the_top_of_the_script_again_are_guarded(passes, method):
    assert not passes(f"""
        import concurrent.futures, multiprocessing, pathlib, wandb
        open("last.ckpt", "w").close()

        def work():
            pathlib.Path("made.txt").write_text("by the worker")
            return wandb.init(mode="online")

        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                assert pool.submit(work).result() == "disabled"
            assert open("made.txt").read() == "by the worker"
    """)


def test_the_users_own_sitecustomize_still_runs(passes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    assert not passes("""
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        assert subprocess.check_output([sys.executable, "-c", "open('made.txt', 'w')"]) == b"mine\\n"
    """)


@pytest.mark.skipif(not landlock.is_available(), reason="needs Linux with Landlock")
def test_other_programs_and_compiled_code_cannot_write(passes):
    source = """
        import ctypes, os, pyarrow
        for command in ("rm last.ckpt", "mv last.ckpt old.ckpt", "echo x > last.ckpt", "mkdir out", "ln -s x y"):
            assert os.system(command) != 0, command
        assert ctypes.CDLL(None).unlink(b"last.ckpt") == -1
        try:
            pyarrow.OSFile("last.ckpt", "w")
        except PermissionError:
            assert os.system("cp last.ckpt $TMPDIR/x && mv $TMPDIR/x data/copy > /dev/null") == 0
    """
    assert passes(source, writable=["data"]) == {"data", "data/copy"}


def test_download_caches_are_real_unless_they_hold_the_project(tmp_path, tmp_path_factory):
    def write():
        os.environ.update(HF_HOME=os.getcwd(), TRITON_CACHE_DIR=str(tmp_path))
        guard(str(scratch), [])
        for name in ("hub/x", "out/x"):
            pathlib.Path(name).touch()

    project, scratch = tmp_path / "project", tmp_path_factory.mktemp("scratch")
    in_a_project(project, write)
    assert list(project.rglob("x")) == [project / "hub/x"]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs Linux")
def test_a_checkpoint_in_shared_memory_is_a_real_file(passes):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        passes(f"with open({file.name!r}, 'w') as file: file.write('new')")
        assert file.read() == b""


def test_cloud_storage_is_read_and_never_changed(passes):
    assert not passes("""
        import fsspec, torch
        from fsspec.implementations.memory import MemoryFileSystem

        class Bucket(MemoryFileSystem):
            protocol = "lakefs"

        fsspec.filesystem("memory").pipe("/run/last.ckpt", b"real")
        bucket = Bucket()
        with bucket.transaction, bucket.open("/run/last.ckpt", "wb") as file:
            torch.save(1, file)
        bucket.pipe("/run/last.ckpt", b"new")
        bucket.put("train.py", "/run/")
        bucket.rm("/run", recursive=True)
        assert bucket.find("/") == ["/run/last.ckpt"] and bucket.open("/run/last.ckpt").read() == b"real"
    """)


def test_trackers_that_the_script_calls_itself_get_the_scratch_folder(passes, tmp_path):
    (tmp_path / "mlflow.py").write_text(
        "def set_tracking_uri(uri): return uri\n"
        "class MlflowClient:\n"
        "    def __init__(self, tracking_uri=None): self.uri = tracking_uri"
    )
    assert not passes("""
        import mlflow
        from torch.utils.tensorboard import SummaryWriter
        assert mlflow.set_tracking_uri("real") == mlflow.MlflowClient(tracking_uri="real").uri != "real"
        with SummaryWriter("runs/today") as writer:
            writer.add_scalar("loss", 1.0)
    """)
