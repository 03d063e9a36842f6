import pytest

from gradcomp_lightning import EF21, CompressionMethod, LayerwiseAdaptive
from gradcomp_lightning.config import resolve_config


def test_k_is_the_share_of_entries_of_every_sparse_method():
    assert resolve_config("ef21:k=0.01").method == EF21(compression_ratio=0.01)
    assert CompressionMethod.from_dict({"method": "layerwise", "K": "0.2"}) == LayerwiseAdaptive(base_ratio=0.2)
    for spec in ("ef21:k=0.01,compression_ratio=0.1", "ef21:k=0.01,compression-ratio=0.1"):
        with pytest.raises(ValueError, match="'compression_ratio' is given twice"):
            resolve_config(spec)
    with pytest.raises(ValueError, match="Unknown signsgd setting 'k'"):
        resolve_config("signsgd:k=0.01")
