"""`hotrow score`, in this process and through Triton."""

import csv
import gzip
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.bundle import Bundle, write_manifest
from hotrow.bundle.delta import Delta
from hotrow.client.served import Statistics
from hotrow.commands.score import score
from hotrow.common.metrics import auc, describe_quality, log_loss
from hotrow.features.encoding.encoder import encoding_of
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable
from hotrow.serving.scoring import draft, job, score_file
from hotrow.serving.scoring.job import Scored, Times
from hotrow.serving.scoring.servers import Traffic
from hotrow.serving.scoring.summary import summarise
from support.cli import hotrow as cli
from support.cli import hotrow_error, read_scores
from support.gateway import gateway
from support.serving import serve_command

COLUMNS = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


@pytest.fixture(scope="module")
def rows(fixtures):
    return [line.split("\t") for line in (fixtures / "rows.tsv").read_text().splitlines()]


@pytest.fixture(scope="module")
def expected(fixtures):
    return read_scores(fixtures / "scores_v1.csv")


@pytest.fixture(scope="module")
def model(fixtures):
    bundle = fixtures / "bundle_v1"
    return hotrow.load(bundle, "onnxruntime").predict, encoding_of(Bundle.open(bundle))


def write_log(path, rows, ids):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        csv.writer(file).writerows(
            [["Id", *COLUMNS], *([i, *r] for i, r in zip(ids, rows, strict=True))]
        )
    return path


@pytest.fixture(scope="module")
def parts(rows, tmp_path_factory):
    """Twelve files of the twenty rows, with one bad row in every third file."""
    folder = tmp_path_factory.mktemp("parts")
    for n in range(12):
        damaged = [*rows[:-1], [rows[-1][0], "oops", *rows[-1][2:]]] if n % 3 == 0 else rows
        write_log(folder / f"{n:02}.csv", damaged, range(20 * n, 20 * n + 20))
    return folder


def check_parts(out, expected):
    table, scores = pd.read_csv(out), np.tile(expected, 12)
    scores[19::60] = np.nan
    assert table["Id"].tolist() == list(range(240))
    np.testing.assert_allclose(table["score"], scores, atol=1e-5)
    assert pd.read_csv(draft.bad_rows_path(out))["line"].tolist() == [21] * 4
    assert {p.name for p in out.parent.iterdir()} == {out.name, draft.bad_rows_path(out).name}


def test_through_a_server_with_quality_and_where_the_time_went(
    server, fixtures, rows, expected, tmp_path
):
    out, through = tmp_path / "o.csv", ("--url", server.address.url, "--model", "fixture")
    printed = cli("score", fixtures / "rows.tsv", *through, "--out", out)
    np.testing.assert_allclose(read_scores(out), expected, atol=1e-5)
    labels = [int(row[0]) for row in rows]
    assert describe_quality(auc(labels, expected), log_loss(labels, expected)) in printed
    assert re.search(r"read \S+ encode \S+ network \S+ queue \S+ compute \S+ write", printed)
    assert "mean batch on the server: 20.0 rows" in printed


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_ids_pass_through_unchanged_but_never_as_formulas(model, rows, expected, tmp_path, name):
    ids = ["007", "-3", "a,b", 'say "hi"', "=1+1", "é", *map(str, range(10**20, 10**20 + 14))]
    if name.endswith("parquet"):
        text = write_log(tmp_path / "text.csv", rows, ids)
        pd.read_csv(text, dtype=str).to_parquet(tmp_path / name)
    else:
        write_log(tmp_path / name, rows, ids)
    score_file(tmp_path / name, tmp_path / "o.csv", *model)
    table = pd.read_csv(tmp_path / "o.csv", dtype={"Id": str})
    assert list(table) == ["score", "Id"]
    assert table["Id"].tolist() == [text.replace("=", "'=") for text in ids]
    np.testing.assert_allclose(table["score"], expected, atol=1e-5)


def test_a_bad_row_stops_the_run_or_keeps_its_place(parts, fixtures, tmp_path):
    out = tmp_path / "o.csv"
    command = ("score", parts / "00.csv", "--bundle", fixtures / "bundle_v1", "--out", out)
    assert "line 21, column I1" in hotrow_error(*command)
    assert not list(tmp_path.iterdir())
    assert "left 1 bad rows" in cli(*command, "--skip-bad-rows", "--keep=")
    assert pd.read_csv(out)["score"].isna().tolist() == [False] * 19 + [True]


@settings(max_examples=12)
@given(st.lists(st.integers(0, 5), max_size=3))
def test_any_series_of_failures_ends_in_the_same_file(
    model, parts, expected, tmp_path_factory, lives
):
    out, (predict, encoding) = tmp_path_factory.mktemp("out") / "o.csv", model
    options = {"skip_bad_rows": True, "model_id": "one", "in_flight": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draft, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(job, "BLOCK_ROWS", 1)
        done = 0
        for batches in lives:
            answers = [predict] * min(batches, 11 - done)
            with pytest.raises(IndexError):
                score_file(parts, out, lambda i, a=answers: a.pop()(i), encoding, **options)
            done += min(batches, 11 - done)
    scored = score_file(parts, out, predict, encoding, **options)
    assert (scored.resumed_rows, scored.rows, scored.bad_rows) == (20 * done, 240, 4)
    check_parts(out, expected)


def test_a_killed_run_resumes_with_its_quality_unless_the_model_differs(
    model, parts, expected, fixtures, tmp_path
):
    program = """
import itertools, os, pathlib, sys, time, hotrow
from hotrow.features.encoding.encoder import encoding_of
from hotrow.bundle.bundle import Bundle
from hotrow.serving.scoring import draft, job, score_file
job.BLOCK_ROWS = 1
bundle, parts, out = map(pathlib.Path, sys.argv[1:])
options = dict(skip_bad_rows=True, model_id="one", in_flight=1)
draft._CHECKPOINT_SECONDS, calls, model = 0, itertools.count(), hotrow.load(bundle, "onnxruntime")
def predict(inputs):
    if next(calls) == 6:
        os.kill(os.getpid(), 9)
    return model.predict(inputs)
score_file(parts, out, predict, encoding_of(Bundle.open(bundle)), **options)"""
    out, other = tmp_path / "one" / "o.csv", tmp_path / "other" / "o.csv"
    killed = subprocess.run([sys.executable, "-c", program, fixtures / "bundle_v1", parts, out])
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    with out.with_name("o.csv.partial").open("a") as partial:
        partial.write("0.5,half a li")
    shutil.copytree(out.parent, other.parent)
    resumed = score_file(parts, out, *model, skip_bad_rows=True, model_id="one")
    afresh = score_file(parts, other, *model, skip_bad_rows=True, model_id="other")
    assert resumed.resumed_rows >= 100 > afresh.resumed_rows == 0
    assert (resumed.auc, resumed.log_loss) == (afresh.auc, afresh.log_loss)
    check_parts(out, expected)
    check_parts(other, expected)


def test_a_checkpoint_of_version_1_is_taken_up(fixtures, tmp_path):
    shutil.copy(fixtures / "score_resume_v1.json", tmp_path / "o.csv.resume")
    (tmp_path / "o.csv.partial").write_text("score\n0.25\n0.75\n0.")
    with draft.Draft(tmp_path / "o.csv", "job") as taken_up:
        with pytest.raises(hotrow.HotrowError, match="another `hotrow score` is writing"):
            draft.Draft(tmp_path / "o.csv", "job")
        taken_up.finish([])
    assert (taken_up.rows, taken_up.position, taken_up.tally.auc) == (2, 1, 1.0)
    assert (tmp_path / "o.csv").read_text() == "score\n0.25\n0.75\n"


def test_rows_spread_over_servers_and_outlast_one(server, rows, expected, tmp_path):
    log = write_log(tmp_path / "log.csv", rows * 400, range(8000))
    with gateway(server, [None, *[502] * 99]) as (failing, faults):
        urls = ("--url", f"{failing},{server.address.grpc_url}", "--model=fixture")
        printed = cli("score", log, *urls, "--out", tmp_path / "o.csv")
    assert len(faults) < 99
    assert f"going on without {failing}" in printed
    table = pd.read_csv(tmp_path / "o.csv")
    assert table["Id"].tolist() == list(range(8000))
    np.testing.assert_allclose(table["score"], np.tile(expected, 400), atol=1e-5)


def test_raw_rows_follow_the_encoding_of_the_version_that_answers(
    server, bundle, fixtures, rows, expected, tmp_path
):
    frame = pd.DataFrame(rows, columns=COLUMNS)
    features = bundle / "features.json"
    features.write_text(features.read_text().replace('"mean": ', '"mean": -'))
    manifest = Bundle.open(bundle).manifest
    write_manifest(bundle, "fixture", manifest, manifest.tables)
    changed = hotrow.load(bundle, "onnxruntime").predict(
        encoding_of(Bundle.open(bundle)).encode(frame)
    )["output_1"]
    assert np.abs(changed[:, 0] - expected).max() > 1e-3
    with (
        serve_command(tmp_path, fixtures / "bundle_v1") as (_, address),
        hotrow.Client(address.url) as client,
    ):
        np.testing.assert_allclose(client.predict(frame)["output_1"][:, 0], expected, atol=1e-5)
        cli("models", "load", bundle, "--url", address.url)
        np.testing.assert_allclose(client.predict(frame)["output_1"], changed, atol=1e-5)
        urls = (f"--url={server.address.url}", f"--url={address.url}", "--model=fixture")
        message = hotrow_error("score", fixtures / "rows.tsv", *urls, "--out", tmp_path / "o.csv")
    assert "so that one model scores the whole file" in message


@pytest.mark.parametrize(
    ("max_batch", "forms_batches", "mean", "most_at_once", "advice"),
    [
        (64, True, 64, 6, "serve with --max-batch 4096"),
        (4096, True, 20, 6, "batches are not forming; serve with --queue-delay-us"),
        (4096, False, 20, 6, 'batches are not forming; set "dynamic_batching": true'),
        (4096, True, 4000, 6, "the server set the pace"),
        (4096, True, 4000, 16, "reading, encoding and writing set the pace"),
    ],
)
def test_it_says_what_to_change(max_batch, forms_batches, mean, most_at_once, advice):
    served = SimpleNamespace(max_batch=max_batch, forms_batches=forms_batches, is_batched=True)
    # Half of the server's requests were another client's.
    traffic = Traffic(50, 6.0, Statistics(100, 100 * mean, 100, 4.0, 10.0), most_at_once)
    lines = summarise(Scored(50 * mean, times=Times(wall=1.0)), traffic, served)
    assert "network 1.00, queue 2.00, compute 3.00" in lines[1]
    assert advice in lines[-1]


def test_no_file_that_a_run_writes_may_be_its_input(model, rows, tmp_path):
    log = write_log(tmp_path / "o.bad_rows.csv", rows, range(20))
    before = log.read_bytes()
    with pytest.raises(hotrow.HotrowError, match="other than the input"):
        score_file(log, tmp_path / "o.csv", *model, skip_bad_rows=True)
    with pytest.raises(hotrow.HotrowError, match="apart from"):
        score_file(tmp_path, tmp_path / "scores.csv", *model)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {log: before}


def test_a_damaged_archive_of_arrays_is_named(model, tmp_path):
    np.savez_compressed(path := tmp_path / "x.npz", k=np.arange(1000))
    data = path.read_bytes()
    path.write_bytes(data[:55] + b"\xff" * 20 + data[75:])
    with pytest.raises(hotrow.HotrowError, match=r"x\.npz: expected arrays .*decompressing"):
        score_file(path, tmp_path / "o.csv", *model)


def test_an_update_between_two_runs_changes_the_model(bundle, fixtures, tmp_path, monkeypatch):
    def note_the_id(*arguments, model_id, **options):
        ids.append(model_id)
        return score_file(*arguments, model_id=model_id, **options)

    ids = []
    monkeypatch.setattr(job, "score_file", note_the_id)
    monkeypatch.setattr("hotrow.commands.score._keep_freed_memory", lambda: None)
    for run in range(3):
        if run == 2:
            live = LiveTable(_native.read_config(str(bundle / "hps.json"))[0])
            live.update(Delta.of([1], np.ones((1, live.log.width))), "test")
        score(fixtures / "rows.tsv", tmp_path / "o.csv", bundle=bundle, runtime="onnxruntime")
    assert ids[0] == ids[1] != ids[2]
