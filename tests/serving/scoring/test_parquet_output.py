"""`hotrow score --out scores.parquet`, and the counts of what scoring skipped or cut."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.features.encoding.encoder import encoding_of
from hotrow.serving.scoring import job, output
from hotrow.serving.scoring.job import score_file
from support.cli import hotrow as cli
from support.logs import shop_log, write_csv

LOG = shop_log(6) | {"user_id": list("abcdef")}
IDS = ["007", " 1 ", "=1+1", "'x", 'a,"b"\nc', "e\u0301"]


@pytest.fixture(scope="module")
def model(fixtures):
    folder = fixtures / "trained_v2"
    return hotrow.load(folder, "onnxruntime").predict, encoding_of(Bundle.open(folder))


def scores_of(model, log):
    (scores,) = model[0](model[1].encode(log)).values()
    return scores[:, 0].tolist()


def test_text_is_kept_byte_for_byte(model, tmp_path):
    log = write_csv(tmp_path / "log.csv", LOG | {"request": IDS, "price": [*LOG["price"][:5], "x"]})
    score_file(log, tmp_path / "o.parquet", *model, skip_bad_rows=True)
    table = parquet.read_table(tmp_path / "o.parquet")
    assert table.schema == pa.schema({"score": pa.float32(), "request": pa.string()})
    assert table["request"].to_pylist() == IDS
    assert table["score"].to_pylist() == pytest.approx([*scores_of(model, LOG)[:5], None])
    assert {p.name for p in tmp_path.iterdir()} == {"log.csv", "o.parquet", "o.bad_rows.csv"}
    log.write_bytes(log.read_bytes().replace(b"007", b"\xff7"))
    score_file(log, tmp_path / "o.parquet", *model, skip_bad_rows=True)
    assert parquet.read_table(tmp_path / "o.parquet")["request"][0].as_py() == b"\xff7"


@pytest.mark.parametrize(
    "ids",
    [pa.array([2**64 - 1, None, 0, 1, 2, 3], pa.uint64()), pa.array([b"\xff\0", b"a", None] * 2)],
)
def test_a_parquet_column_keeps_its_type(model, tmp_path, ids):
    parquet.write_table(pa.table(LOG | {"request": ids}), tmp_path / "log.parquet")
    score_file(tmp_path / "log.parquet", tmp_path / "o.parquet", *model)
    assert parquet.read_table(tmp_path / "o.parquet")["request"].combine_chunks() == ids


@pytest.mark.parametrize("block_rows", [1, 100])
def test_a_resumed_run_over_files_of_two_types(model, tmp_path, monkeypatch, block_rows):
    (logs := tmp_path / "logs").mkdir()
    long_bags = LOG | {"tags": [["tag1"] * n for n in range(1, 7)], "request": range(6)}
    parquet.write_table(pa.table(long_bags), logs / "1.parquet")
    for name in "2.csv", "3.csv":
        write_csv(logs / name, long_bags)
        (logs / name).write_text((logs / name).read_text() + "\n,,,\n")
    monkeypatch.setattr(output, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(job, "BLOCK_ROWS", block_rows)
    out, options = tmp_path / "o.parquet", {"model_id": "m", "allow_updates": True, "in_flight": 1}
    answers = [model[0]] * (2 if block_rows == 1 else 0)
    with pytest.raises(IndexError):
        score_file(logs, out, lambda inputs: answers.pop()(inputs), model[1], **options)
    assert not out.exists()
    scored = score_file(logs, out, *model, **options)
    assert scored.resumed_rows == (12 if block_rows == 1 else 0)
    assert (scored.blank_rows, scored.cut_bags) == (4, {"TAGS": 6})
    table = parquet.read_table(out)
    assert table["request"].to_pylist() == list("012345") * 3
    np.testing.assert_allclose(table["score"], scores_of(model, long_bags) * 3, rtol=1e-6)


def test_no_rows_and_arrays(model, tmp_path):
    out = tmp_path / "o.parquet"
    score_file(write_csv(tmp_path / "log.csv", {name: [] for name in LOG}), out, *model)
    assert parquet.read_table(out).to_pydict() == {"score": [], "request": []}
    np.savez(tmp_path / "rows.npz", **model[1].encode(LOG))
    score_file(tmp_path / "rows.npz", out, *model)
    assert parquet.read_table(out).to_pydict() == {"score": scores_of(model, LOG)}


def test_the_command_prints_the_counts(fixtures, tmp_path):
    log = write_csv(tmp_path / "log.csv", LOG | {"tags": [["tag1"] * n for n in range(6)]})
    log.write_text(log.read_text().replace("\n", "\n\n", 2))
    printed = cli("score", log, "--bundle", fixtures / "trained_v2", "--out", tmp_path / "o.pq")
    assert "skipped 2 blank rows" in printed
    assert "cut 1 bags of TAGS short" in printed
    assert parquet.read_table(tmp_path / "o.pq").num_rows == 6
