"""Bad input gets its cause, a non-zero exit and no traceback."""

import numpy as np
import pytest

from support.cli import hotrow, hotrow_error, read_scores

VECTORS = "tables/embedding/emb_vector"


@pytest.mark.parametrize("command", ["verify", "engine", "serve"])
@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        (VECTORS, None, f"{VECTORS}: the table's file is missing"),
        (VECTORS, b"1234", f"{VECTORS}: found 4 bytes, expected"),
        ("hps.json", b'{"supportlonglong": true,\n oops}', "hps.json: not valid JSON"),
        ("manifest.json", None, "found no manifest.json"),
    ],
)
def test_a_damaged_bundle(bundle, command, file, contents, cause):
    (bundle / file).unlink() if contents is None else (bundle / file).write_bytes(contents)
    assert cause in hotrow_error(command, bundle)


def test_config_check(bundle):
    assert "is valid" in hotrow("config", "check", bundle / "hps.json")
    (bundle / VECTORS).unlink()
    assert "is missing" in hotrow_error("config", "check", bundle / "hps.json")
    assert "is valid" in hotrow("config", "check", bundle / "hps.json", "--no-tables")


def test_scoring_arrays_and_keeping_the_old_output_when_their_shape_is_wrong(bundle, tmp_path):
    arrays, out = tmp_path / "in.npz", tmp_path / "out.csv"
    np.savez(
        arrays, categorical_features=np.ones((3, 26), int), numerical_features=np.ones((3, 13))
    )
    hotrow("score", arrays, "--bundle", bundle, "--out", out)
    np.savez(
        arrays, categorical_features=np.ones((5, 26), int), numerical_features=np.ones((5, 12))
    )
    assert "found shape [5, 12], expected [-1, 13]" in hotrow_error(
        "score", arrays, "--bundle", bundle, "--out", out
    )
    assert len(read_scores(out)) == 3


def test_other_mistakes(bundle, tmp_path):
    text, out = tmp_path / "text", tmp_path / "out"
    text.write_text("hello, world\n")
    assert "exactly one of --url" in hotrow_error("score", text, "--out", out)
    assert "other than the input" in hotrow_error("score", text, "--bundle", bundle, "--out", text)
    assert "none: cannot open" in hotrow_error("train", tmp_path / "none", "--out", out)
    assert "not an ONNX model" in hotrow_error("convert", text, "--out", out)
    assert "expected a path outside" in hotrow_error(
        "convert", bundle / "model.onnx", "--out", bundle
    )
    assert "--gpus: found '0,x'" in hotrow_error("serve", bundle, "--gpus", "0,x")
    assert not out.exists()
