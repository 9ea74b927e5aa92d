"""A kill or a full disk, at any write, leaves the old output or the new, and a rerun succeeds.

Each command is stopped at its last rename and at a seeded sample of its other writes.
HOTROW_TEST_FAULTS sets the size of that sample.
"""

import os
import random
import shutil
import signal
import subprocess

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.features.synthetic import write_synthetic_log
from hotrow.serving.engine.origin import read_trusted_engine
from support.cli import COMMAND
from support.graphs import save_model, weights
from support.serving import compile_preload

SAMPLE = int(os.environ.get("HOTROW_TEST_FAULTS", 1))
NEVER = 2**62


@pytest.fixture(scope="module")
def faulty_disk(tmp_path_factory):
    return compile_preload("faulty_disk", tmp_path_factory.mktemp("disk"), area="faults")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def interrupt(faulty_disk, tmp_path, out):
    """`state` reads the output in `out`, and fails unless it is whole."""
    log, saved = tmp_path / "changes", tmp_path / "saved"

    def run(arguments, kind="kill", at=NEVER):
        log.write_bytes(b"")
        fault = {"FOLDER": out, "LOG": log, "KIND": kind, "AT": at}
        variables = {f"FAULT_{name}": str(value) for name, value in fault.items()}
        return subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | variables | {"LD_PRELOAD": faulty_disk},
            capture_output=True,
            text=True,
            start_new_session=True,
        )

    def succeed(arguments):
        done = run(arguments)
        assert done.returncode == 0, done.stderr

    def check(arguments, state):
        before = state()
        shutil.copytree(out, saved)
        succeed(arguments)
        after, changes, names = state(), log.read_text().split(), set(out.iterdir())
        assert after != before
        last = max(n for n, call in enumerate(changes) if call.startswith(("rename", "pwrite")))
        faults = [("kill", last), ("full", last - 1)]
        every = [(kind, at) for kind in ("kill", "full") for at in range(len(changes))]
        faults += random.Random(0).sample(every, min(SAMPLE, len(every)))
        for kind, at in faults:
            shutil.rmtree(out)
            shutil.copytree(saved, out)
            done, where = run(arguments, kind, at), f"{kind} at {at} of {changes}"
            assert state() in ((before, after) if done.returncode else (after,)), where
            if kind == "kill":
                assert done.returncode == -signal.SIGKILL, where
            elif done.returncode:
                assert "No space left on device" in done.stderr, where + done.stderr
                assert "Traceback" not in done.stderr, where + done.stderr
            succeed(arguments)
            assert state() == after, where
            left = set(out.iterdir()) - names
            assert not any(any(folder.iterdir()) for folder in left), where

    return check


def checked_id(folder):
    bundle = Bundle.open(folder)
    bundle.verify_checksums()
    return bundle.manifest.id


def test_convert(interrupt, out, tmp_path, bundle):
    text = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }"
    source = save_model(tmp_path, text, t=weights(2000, 4))
    shutil.move(bundle, out / "b")
    interrupt(["convert", source, "--out", out / "b"], lambda: checked_id(out / "b"))


def test_engine(interrupt, out, bundle):
    pytest.importorskip("tensorrt_rtx_bindings")
    shutil.move(bundle, out / "b")
    subprocess.run([*COMMAND, "engine", out / "b", "--max-batch=2"], check=True)
    interrupt(
        ["engine", out / "b", "--max-batch=3"],
        lambda: read_trusted_engine(Bundle.open(out / "b")).max_batch,
    )


def test_update(interrupt, out, tmp_path, bundle):
    shutil.move(bundle, out / "b")
    table = Bundle.open(out / "b").manifest.tables[0]
    hotrow.write_delta(tmp_path / "delta", [1, 2], weights(2, table.width))
    interrupt(
        ["update", out / "b", "--table", table.name, "--delta", tmp_path / "delta"],
        lambda: hotrow.HPS(out / "b" / "hps.json").lookup([1, 2], "fixture", 0).tobytes(),
    )


def test_score(interrupt, out, tmp_path, bundle):
    rows = {"categorical_features": np.ones((9, 26), int), "numerical_features": weights(9, 13)}
    np.savez(tmp_path / "rows.npz", **rows)
    (out / "scores.csv").write_text("score\n0.5\n")
    interrupt(
        ["score", tmp_path / "rows.npz", "--bundle", bundle, "--out", out / "scores.csv"],
        (out / "scores.csv").read_text,
    )


@pytest.mark.timeout(3600)
def test_train(interrupt, out, tmp_path, bundle):
    if "HOTROW_TEST_FAULTS" not in os.environ:
        pytest.skip("trains twice for each fault; run `make test-long`")
    write_synthetic_log(tmp_path / "log.tsv", 500)
    shutil.move(bundle, out / "b")

    def rows():
        checked_id(out / "b")
        return (out / "b" / "tables" / "embedding" / "emb_vector").read_bytes()

    interrupt(["train", tmp_path / "log.tsv", "--epochs=1", "--out", out / "b"], rows)
