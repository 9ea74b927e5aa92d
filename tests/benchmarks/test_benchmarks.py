"""That the benchmarks measure the right thing. No time is asserted."""

import json

import numpy as np
import pytest
import torch

import hotrow
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import check_rows, keys_of, values_of
from hotrow.benchmarks.models.reference_dlrm import ReferenceDlrm, write_reference_bundle
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import operators


def test_the_baseline_is_the_reference_model_and_its_bundle_scores_alike(tmp_path):
    torch.manual_seed(0)
    model, table = ReferenceDlrm().eval().requires_grad_(False), torch.randn(500, 128) * 0.1
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_368_897
    write_reference_bundle(model, table, tmp_path / "b", 64)
    assert "HPS_DOT_TRT" in operators(tmp_path / "b")
    rows, numbers = torch.randint(500, (9, 26)), torch.rand(9, 13)
    inputs = {"categorical_features": keys_of(rows.numpy()), "numerical_features": numbers.numpy()}
    found = hotrow.load(tmp_path / "b", "torch").predict(inputs)["output_1"]
    np.testing.assert_allclose(found, model(rows, numbers, table.half().float()), atol=1e-5)
    assert (model(rows.roll(1, 0), numbers, table) - model(rows, numbers, table)).abs().max() > 5e-3


@pytest.mark.parametrize("other", [6, 5 + 2**24])
def test_a_wrong_row_stops_a_benchmark(other):
    check_rows(values_of(torch.tensor([5])), torch.tensor([5]))
    with pytest.raises(hotrow.HotrowError, match="wrong row"):
        check_rows(values_of(torch.tensor([other])), torch.tensor([5]))


def test_a_speedup_inverts_the_ratio():
    assert Result("w", 5, "us", 10).ratio == 0.5
    assert Result("w", 5, "us", 10, as_speedup=True).ratio == 2
    assert Result("w", 5, "us").ratio is None


def test_a_users_bundle_gives_a_table_json_and_a_plot(bundle, fixtures, tmp_path):
    printed = cli("bench", "--bundle", bundle, "--data", fixtures / "rows.tsv", "--out", tmp_path)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["hardware"] in printed
    assert report["results"][0]["work"] == "fixture, torch in fp32, batch 32"
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_gpu_suites_say_that_they_need_one(no_gpu):
    assert "needs a GPU" in hotrow_error("bench", "lookup")
