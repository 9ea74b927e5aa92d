import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.serving.verify import compare
from support.cli import hotrow, hotrow_error
from support.graphs import save_model, to_bundle, weights


def test_one_altered_row_fails(bundle):
    assert "torch runtime on" in hotrow("verify", bundle)
    values = np.memmap(bundle / "tables" / "embedding" / "emb_vector", np.float32, "r+")
    values[-1] = np.nextafter(values[-1], 1)
    values.flush()
    assert "embedding/emb_vector: changed since the bundle was written" in hotrow_error(
        "verify", bundle
    )


def test_a_source_model_with_one_other_row_fails(tmp_path):
    text, table = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }", weights(20, 4)
    bundle, _ = to_bundle(save_model(tmp_path, text, t=table))
    assert "within 0.0e+00" in hotrow("verify", bundle, "--against", tmp_path / "source.onnx")
    table[7, 2] += 1e-3
    assert "bundle differs from" in hotrow_error(
        "verify", bundle, "--against", save_model(tmp_path, text, t=table)
    )


def test_a_nan_never_passes():
    with pytest.raises(HotrowError, match=r"y\[1\]: found nan"):
        compare("a", {"y": np.array([0, np.nan])}, "b", {"y": np.zeros(2)}, 1.0)
