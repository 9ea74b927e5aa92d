"""`hotrow score`, in this process and through Triton."""

import csv
import gzip
import os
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
from hotrow.client.served import Statistics
from hotrow.client.transports.base import Endpoint
from hotrow.common.metrics import auc, describe_quality, log_loss
from hotrow.features.encoding.encoder import encoding_of
from hotrow.pipelines.scoring import ScoreOptions, score_on_servers, score_with_bundle
from hotrow.serving.scoring import job, output
from hotrow.serving.scoring.job import Scored, Times, score_file
from hotrow.serving.scoring.servers import Traffic
from hotrow.serving.scoring.summary import summarise
from hotrow.serving.scoring.table_versions import TableVersions
from hotrow.serving.triton.repository.planning import deploy_bundle
from support.cli import COMMAND, hotrow_error, read_scores
from support.cli import hotrow as cli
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
    assert pd.read_csv(output.bad_rows_path(out))["line"].tolist() == [21] * 4
    assert {p.name for p in out.parent.iterdir()} == {out.name, output.bad_rows_path(out).name}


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
    options = {"skip_bad_rows": True, "model_id": "one", "in_flight": 1, "allow_updates": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "_CHECKPOINT_SECONDS", 0)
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
from hotrow.serving.scoring import job, output
job.BLOCK_ROWS = 1
bundle, parts, out = map(pathlib.Path, sys.argv[1:])
options = dict(skip_bad_rows=True, model_id="one", in_flight=1, allow_updates=True)
output._CHECKPOINT_SECONDS, calls, model = 0, itertools.count(), hotrow.load(bundle, "onnxruntime")
def predict(inputs):
    if next(calls) == 6:
        os.kill(os.getpid(), 9)
    return model.predict(inputs)
job.score_file(parts, out, predict, encoding_of(Bundle.open(bundle)), **options)"""
    out, other = tmp_path / "one" / "o.csv", tmp_path / "other" / "o.csv"
    killed = subprocess.run([sys.executable, "-c", program, fixtures / "bundle_v1", parts, out])
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    with out.with_name("o.csv.partial").open("a") as partial:
        partial.write("0.5,half a li")
    shutil.copytree(out.parent, other.parent)
    resumed = score_file(parts, out, *model, skip_bad_rows=True, model_id="one", allow_updates=True)
    afresh = score_file(parts, other, *model, skip_bad_rows=True, model_id="other")
    assert resumed.resumed_rows >= 100 > afresh.resumed_rows == 0
    assert (resumed.auc, resumed.log_loss) == (afresh.auc, afresh.log_loss)
    check_parts(out, expected)
    check_parts(other, expected)


def test_a_checkpoint_of_version_1_is_resumed(fixtures, tmp_path):
    shutil.copy(fixtures / "score_resume_v1.json", tmp_path / "o.csv.resume")
    (tmp_path / "o.csv.partial").write_text("score\n0.25\n0.75\n0.")
    with output.PartialOutput(
        tmp_path / "o.csv", output.Job("job", allows_updates=True)
    ) as resumed:
        with pytest.raises(hotrow.HotrowError, match="another `hotrow score` is writing"):
            output.PartialOutput(tmp_path / "o.csv", None)
        resumed.finish([])
    assert (resumed.rows, resumed.position, resumed.tally.auc) == (2, 1, 1.0)
    assert (tmp_path / "o.csv").read_text() == "score\n0.25\n0.75\n"


def test_rows_spread_over_servers_and_outlast_one(server, rows, expected, tmp_path):
    log = write_log(tmp_path / "log.csv", rows * 400, range(8000))
    with gateway(server, [None, *[502] * 99]) as (failing, faults):
        urls = ("--url", f"{failing},{server.address.grpc_url}", "--model=fixture")
        printed = cli("score", log, *urls, "--out", tmp_path / "o.csv")
    assert len(faults) < 99
    assert f"continuing without {failing}" in printed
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
    assert "one model must score the whole file" in message


@pytest.mark.parametrize(
    ("max_batch", "has_dynamic_batching", "mean", "max_in_flight", "advice"),
    [
        (64, True, 64, 6, "serve with --max-batch 4096"),
        (4096, True, 20, 6, "batches are not forming; serve with --queue-delay-us"),
        (4096, False, 20, 6, 'batches are not forming; set "dynamic_batching": true'),
        (4096, True, 4000, 6, "the server was the bottleneck"),
        (4096, True, 4000, 16, "reading, encoding and writing were the bottleneck"),
    ],
)
def test_it_says_what_to_change(max_batch, has_dynamic_batching, mean, max_in_flight, advice):
    served = SimpleNamespace(
        max_batch=max_batch, has_dynamic_batching=has_dynamic_batching, is_batched=True
    )
    # Half of the server's requests were another client's.
    traffic = Traffic(50, 6.0, Statistics(100, 100 * mean, 100, 4.0, 10.0), max_in_flight)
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


def update_every_row(bundle, scratch):
    table = Bundle.open(bundle).table_folder(0)
    keys = np.fromfile(table / "key", np.int64)
    rows = np.fromfile(table / "emb_vector", np.float32).reshape(len(keys), -1)
    hotrow.write_delta(scratch / "delta", keys, -rows)
    cli("update", bundle, "--table", table.name, "--delta", scratch / "delta")


@pytest.fixture
def checkpoint_each_file(monkeypatch):
    monkeypatch.setattr(output, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(job, "BLOCK_ROWS", 1)


def interrupt(run):
    """Fail a run at its very end, which leaves a checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(output.PartialOutput, "finish")
        with pytest.raises(AttributeError):
            run()


@pytest.fixture(params=["bundle", "server"])
def run(request, bundle, parts, tmp_path, checkpoint_each_file):
    """Scores `parts` with `bundle`, in this process or through a server."""
    out = tmp_path / "out" / "o.csv"

    def score(allow_updates=False):
        options = ScoreOptions(skip_bad_rows=True, allow_updates=allow_updates)
        if request.param == "bundle":
            return score_with_bundle(parts, out, bundle, options, runtime="onnxruntime").scored
        endpoints = [Endpoint.parse(server.address.url)]
        return score_on_servers(parts, out, endpoints, options, model="updated").scored

    if request.param == "bundle":
        yield score
        return
    server = request.getfixturevalue("server")
    overrides = server.overrides.with_settings(name="updated")
    server.models.load(deploy_bundle(Bundle.open(bundle), overrides, server.capabilities))
    yield score
    server.models.unload("updated")


def test_a_run_resumes_only_if_the_tables_were_not_updated_since(run, bundle, expected, tmp_path):
    interrupt(run)
    assert run().resumed_rows == 240
    interrupt(run)
    update_every_row(bundle, tmp_path)
    assert run().resumed_rows == 0
    scores = pd.read_csv(tmp_path / "out" / "o.csv")["score"].to_numpy().reshape(12, 20)[:, :19]
    np.testing.assert_allclose(scores, np.tile(scores[0], (12, 1)), atol=1e-6)
    assert np.abs(scores[0] - expected[:19]).max() > 1e-3


def test_an_update_during_a_run_stops_it_unless_that_is_allowed(
    model, bundle, parts, tmp_path, checkpoint_each_file
):
    predict, encoding = model
    out, calls = tmp_path / "out" / "o.csv", []

    def predict_and_update(inputs):
        calls.append(inputs)
        if len(calls) == 4:
            update_every_row(bundle, tmp_path)
        return predict(inputs)

    options = {"skip_bad_rows": True, "model_id": "one", "in_flight": 1}
    versions = TableVersions([Bundle.open(bundle)])
    with pytest.raises(hotrow.HotrowError, match="updated during the run"):
        score_file(parts, out, predict_and_update, encoding, table_versions=versions, **options)
    assert not out.exists()
    assert score_file(parts, out, *model, allow_updates=True, **options).resumed_rows in (40, 60)


def test_a_run_whose_updates_cannot_be_followed_resumes_only_on_request(
    model, parts, expected, tmp_path, checkpoint_each_file
):
    def run(**options):
        return score_file(parts, out, *model, skip_bad_rows=True, model_id="remote", **options)

    out = tmp_path / "o.csv"
    interrupt(run)
    with pytest.raises(hotrow.HotrowError, match="pass --allow-updates to resume anyway"):
        run()
    assert run(allow_updates=True).resumed_rows == 240
    check_parts(out, expected)


def test_a_user_with_no_home_folder_can_score(fixtures, expected, tmp_path):
    # Numba is told to look only in the home folder, as if the package were read-only too.
    hidden = ("XDG_", "NUMBA_")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(hidden)}
    environment |= {"HOME": "/dev/null", "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator"}
    out = tmp_path / "o.csv"
    arguments = ["score", fixtures / "rows.tsv", "--bundle", fixtures / "bundle_v1", "--out", out]
    subprocess.run([*COMMAND, *arguments], env=environment, check=True)
    np.testing.assert_allclose(read_scores(out), expected, atol=1e-5)
