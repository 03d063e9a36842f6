"""Small inputs that would take without bound to read are refused with a ValueError."""

import dataclasses

import pytest
import torch

from gradcomp_lightning import CompressedGradient, GradientCompressor, RandomK
from gradcomp_lightning.cli.launch_config import read_config
from gradcomp_lightning.config import resolve_config

DOUBLING = ", ".join(f"k{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(25))
ENDLESS = {
    "itself": "&a {method: *a}",
    "deep": "{method: " * 2000 + "topk" + "}" * 2000,
    "doubling": f"{{k0: &a0 [1], {DOUBLING}}}",
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_endless_yaml(kind, tmp_path, monkeypatch):
    (path := tmp_path / "config.yaml").write_text(f"distributed_type: MULTI_CPU\ngradient_compression: {ENDLESS[kind]}")
    with pytest.raises(ValueError, match=r"config\.yaml cannot be parsed.*nested too deeply"):
        read_config(path)
    monkeypatch.setenv("GRADCOMP_CONFIG", f"{{gradient_compression: {ENDLESS[kind]}}}")
    with pytest.raises(ValueError, match=r"GRADCOMP_CONFIG.*nested too deeply"):
        resolve_config()


def test_a_dict_that_holds_itself():
    config = {}
    config["method"] = config
    with pytest.raises(ValueError, match="refers to itself"):
        resolve_config(config)


def test_a_tiny_payload_cannot_claim_gigabytes():
    packed = GradientCompressor("randomk:k=0.01").compress(torch.ones(100))
    forged = dataclasses.replace(packed, method=RandomK(2**-31), original_shape=(2**31,))
    with pytest.raises(ValueError, match=r"8,589,934,592 bytes.*max_bytes"):
        GradientCompressor().decompress(CompressedGradient.from_bytes(forged.to_bytes()))


def test_the_limit_counts_all_results_in_their_dtype():
    compressor = GradientCompressor("topk")
    packed = compressor.compress_all({"a": torch.ones(1000), "b": torch.ones(1000, dtype=torch.bfloat16)})
    assert compressor.decompress(packed["b"], max_bytes=2000).nbytes == 2000
    assert len(compressor.decompress_all(packed, max_bytes=6000)) == 2
    with pytest.raises(ValueError, match="limit is 1,999"):
        compressor.decompress(packed["b"], max_bytes=1999)
    with pytest.raises(ValueError, match="limit is 5,999"):
        compressor.decompress_all(packed, max_bytes=5999)
