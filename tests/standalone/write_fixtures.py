"""Writes the fixture of a new format version: python -m tests.standalone.write_fixtures"""

import safetensors.torch
import torch

from gradcomp_lightning import GradientCompressor, QuantizedGradient
from gradcomp_lightning.standalone.container import FORMAT_VERSION
from tests.models import SPECS
from tests.standalone.test_formats import FIXTURES

if __name__ == "__main__":
    gradient = torch.randn(24, 20, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(5), 0)
    quantized = QuantizedGradient.from_dense(gradient)
    pairs = {"QuantizedGradient": (quantized.to_bytes(), quantized.to_dense())}
    for spec in [*SPECS, "powersgd:rank=2,bits=4"]:
        compressor = GradientCompressor(spec)
        packed = compressor.compress(gradient, "weight")
        pairs[spec] = packed.to_bytes(), compressor.decompress(packed)
    stored = {}
    for name, (blob, dense) in pairs.items():
        stored[f"{name}/bytes"] = torch.frombuffer(bytearray(blob), dtype=torch.uint8)
        stored[f"{name}/dense"] = dense.clone()
    FIXTURES.mkdir(exist_ok=True)
    safetensors.torch.save_file(stored, FIXTURES / f"gradients_v{FORMAT_VERSION}.safetensors")
