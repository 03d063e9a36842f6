import re

from tests.launch import python


def test_demo(tmp_path):
    output = python("examples/demo.py", "--steps=12", f"--logs={tmp_path}")
    assert float(re.search(r"Validation loss: (\S+)", output)[1]) < 5
    assert float(re.search(r"([\d.]+)x fewer", output)[1]) > 35
    assert (tmp_path / "demo/version_0/metrics.csv").exists()


def test_custom_method():
    assert "9.9x smaller; 100 of 500 rows arrived" in python("examples/custom_method.py")
