"""`gradcomp try` from its command line to its report."""

import html.parser
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gradcomp_lightning.cli.main import main
from gradcomp_lightning.config import resolve_config
from tests.launch import ROOT

SCRIPT = str(ROOT / "tests/trial/scripts/with_accelerate.py")
NAME = "<script>alert(1)</script>$x_$&amp;"
EXPLODING = "none:local_steps=2,outer_lr=1000"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_a_trial_recommends_a_spec_and_writes_a_report(hub, tmp_path, capsys):
    configs = ["--configs", f"default;{NAME[:8]}*=signsgd", EXPLODING]
    configs += ["--configs", "slow-link:local_steps=100", "topk;nothing=none"]
    assert main(["try", "--megabits", "1", *configs, SCRIPT, "out", "30", "names"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "trained for 25 steps, and were scored on the next 5 batches" in output  # The script ends after 30.
    assert re.search(r"outer_lr=1000\S* +diverged", output) and "It needs at least 300 steps" in output
    assert "'nothing' matches no trainable parameter" in output and "same first weights" not in output
    assert resolve_config(re.search(r"CompressedDDPStrategy\('(.*?)'\)", output)[1]) == resolve_config(configs[1])

    assert os.listdir(tmp_path) == ["gradcomp-try.html"]
    page = Page((tmp_path / "gradcomp-try.html").read_text("utf-8"))
    assert NAME in page.texts and configs[1] in page.texts and "script" not in page.tags
    assert len(page.links) == 3 and all(link.startswith("data:image/svg+xml") for link in page.links)


def test_the_presets_and_the_scripts_own_config_are_the_candidates(hub, capsys):
    assert (
        main(["try", "--megabits", "1e6", "--latency-ms", "0", "--steps", "20", SCRIPT, "out", "30", "mentions"]) == 0
    )
    rows = re.findall(r"^([\w-]+)\S* .*\dx$", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["plain", "default", "fast-link", "slow-link", "very-slow-link", "topk"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args()", "unrecognized arguments: --steps 3"),
        ("print('nothing to do')", "took no training step"),
        ("pass", "--megabits stands after the script's name"),
        ("x = (", "SyntaxError"),
    ],
)
def test_a_script_that_fails_shows_its_own_error(hub, tmp_path, capsys, source, message):
    (tmp_path / "train.py").write_text(source)
    assert main(["try", "train.py", "--steps", "3", "--megabits=1"]) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script 'missing.py'"),
        (["--ranks", "1", SCRIPT], "--ranks must be at least 2"),
        (["--megabits", "nan", SCRIPT], "--megabits must be"),
        (["--configs", "default", "topq", SCRIPT], "topq"),
        (["--configs", "auto", "--", SCRIPT], "'auto' would choose"),
        (["--report", "/no/such/folder/x.html", SCRIPT], "--report"),
    ],
)
def test_a_mistake_in_the_flags_is_named_before_any_run(capsys, arguments, message):
    assert main(["try", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_real_command_hooks_late_imports_and_leaves_nothing_when_it_is_stopped(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "wandb.py").write_text("def init(**settings):\n    return settings['mode']")
    (tmp_path / "train.py").write_text(
        "import multiprocessing, os, time, wandb\n"
        "lock = multiprocessing.get_context('spawn').Lock()\n"
        "assert wandb.init(mode='online') == 'disabled'\n"
        "open(f'started/{os.getpid()}', 'w').close()\n"
        "time.sleep(600)"
    )
    (started := tmp_path / "started").mkdir()
    command = [sys.executable, "-m", "gradcomp_lightning", "try", "--writable", "started", "train.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE) as process:
        while len(os.listdir(started)) < 2 and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert b"leaked" not in process.communicate()[1]
    assert process.returncode == 130 and not any(psutil.pid_exists(int(pid)) for pid in os.listdir(started))
    assert list(tmp_path.glob("tmp/gradcomp*")) == []
