import functools
import os
import signal

import numpy as np
import pytest

import hotrow
from hotrow.common.isolation import run_isolated
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import save_model, weights

PLAIN = "(int64[N] k) => (float[N, 4] y) { e = Gather(t, k) y = Neg(e) }"


@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        (os.abort, r"m: a library crashed \(SIGABRT\)"),
        (functools.partial(signal.raise_signal, signal.SIGSEGV), r"crashed \(SIGSEGV\)"),
        (functools.partial(int, "x"), "invalid literal"),
    ],
)
def test_a_crash_becomes_one_error(crash, cause):
    with pytest.raises(hotrow.HotrowError, match=cause):
        run_isolated(crash, "m")


def test_a_refused_model_leaves_the_old_bundle_and_its_updates(tmp_path):
    table, out = weights(1000, 4), tmp_path / "b"
    convert = ("convert", save_model(tmp_path, PLAIN, t=table), "--out", out)
    assert "bundle: within 0.0e+00 of" in cli(*convert)
    hotrow.write_delta(tmp_path / "delta", [3], np.ones((1, 4), np.float32))
    cli("update", out, "--delta", tmp_path / "delta")
    assert "--discard-updates" in hotrow_error(*convert)

    save_model(tmp_path, PLAIN.replace("Neg", "Bucketize"), t=table)
    assert "Bucketize" in hotrow_error(*convert, "--discard-updates")
    save_model(tmp_path, PLAIN.replace("y = Neg(e)", "k = Neg(e) y = Neg(k)"), t=table)
    assert "two tensors are named 'k'" in hotrow_error(*convert, "--discard-updates")
    assert (out / "tables" / "t" / "updates.log").exists()

    save_model(tmp_path, PLAIN.replace("Neg", "Softmax<axis = 0>"), t=table)
    assert "alone and whole, because Softmax" in cli(*convert, "--discard-updates")
    assert not (out / "tables" / "t" / "updates.log").exists()
    served = cli("serve", out, "--write-only", "--repository", tmp_path / "repository")
    assert "each request runs alone: Softmax" in served


def test_lengths_that_travel_as_floats_do_not_empty_the_batch(tmp_path):
    """ONNX Runtime's GRU crashes on a batch of no rows."""
    text = """(int64[N, 5] ids, float[N] length) => (float[M, 4] y) {
        rows = Gather(t, ids) whole = Cast<to = 6>(length) has = Greater(whole, zero)
        kept = Compress<axis = 0>(rows, has) lengths = Compress<axis = 0>(whole, has)
        steps = Transpose<perm = [1, 0, 2]>(kept)
        all, last = GRU<hidden_size = 4, linear_before_reset = 1>(steps, w, w, , lengths)
        y = Squeeze(last, first) }"""
    constants = {"t": weights(1000, 4), "w": weights(1, 12, 4), "zero": np.int32(0), "first": [0]}
    source = save_model(tmp_path, text, **constants)
    assert "because Compress" in cli("convert", source, "--out", tmp_path / "b")
