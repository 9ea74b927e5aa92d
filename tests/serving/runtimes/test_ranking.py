"""Requests with shared inputs, or of differing shapes, get the source model's scores in a batch."""

import numpy as np
import pytest
import torch

import hotrow
from hotrow.benchmarks.models.reference_ranker import SHARED, ReferenceRanker, repeated
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import MOST_CANDIDATES
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.batching.plan import plan_batches
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support import rechub_models
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, run_original, to_bundle
from support.rankers import CASES

# With a batch limit of 128, these are joined, padded and split.
ROWS = (5, 1, 64, 17, 300, 2, 65, 33)


def plan_of(folder):
    bundle = Bundle.open(folder)
    return plan_batches(import_graph(read_bundle_graph(bundle)), bundle.manifest)[1]


def check_requests(runtime, requests, expected_of, tolerance=2e-5):
    """Together and alone. The second round replays whatever a GPU has captured in the first."""
    expected = [expected_of(request) for request in requests]
    for _ in range(3 if runtime.device is not None else 1):
        together = runtime.predict_many(requests)
        for request, found, wanted in zip(requests, together, expected, strict=True):
            assert_close(found, wanted, tolerance)
            assert_close(runtime.predict(request), wanted, tolerance)


def check_case(case, source, runtime, tolerance=2e-5):
    random = np.random.default_rng(0)
    requests = [case.request(random, rows) for rows in ROWS]
    check_requests(runtime, requests, lambda request: case.expected(source, request), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_model_scores_as_its_source(tmp_path, name, device):
    case = CASES[name]
    source, bundle, conversion = case.convert(tmp_path, max_batch=128)
    plan = plan_of(bundle)
    assert (plan.layout, plan.padded) == (case.layout, case.padded)
    assert (plan.layout != "whole" and not plan.why_not_joined) == case.joins
    assert conversion.is_batched == (case.layout != "whole")
    check_case(case, source, hotrow.load(bundle, "onnxruntime"))
    check_case(case, source, hotrow.load(bundle, "torch", device=device))


def check_compiled(case, folder, device, caplog):
    source, bundle, _ = case.convert(folder, max_batch=128)
    runtime = open_torch_runtime(Bundle.open(bundle), device, "fp32")
    assert isinstance(runtime, CompiledRuntime)
    check_case(case, source, runtime, 1e-4)
    assert "ONNX Runtime" not in caplog.text


def test_joined_requests_run_as_compiled_code(tmp_path, compiling, caplog):
    check_compiled(CASES["histories of any length"], tmp_path, None, caplog)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_model_runs_as_compiled_code_on_a_gpu(tmp_path, name, compiling, caplog):
    check_compiled(CASES[name], tmp_path, 0, caplog)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    torch.manual_seed(0)
    model, source = ReferenceRanker(1000), tmp_path_factory.mktemp("ranker") / "ranker.onnx"
    model.export(source)
    return model, source, *to_bundle(source, shared=SHARED)


def check_ranker(ranker, runtime, tolerance):
    model, source, *_ = ranker
    requests = [model.request(np.random.default_rng(rows), rows) for rows in (3, 70, 1)]
    check_requests(runtime, requests, lambda each: run_original(source, repeated(each)), tolerance)


def test_a_transformer_over_the_history_runs_once(ranker):
    *_, bundle, conversion = ranker
    assert "multiplications (98%) and 201 of its 202 lookups" in conversion.sharing
    check_ranker(ranker, hotrow.load(bundle, "onnxruntime"), 2e-5)


def test_both_attention_layers_are_fused_in_16_bits(ranker):
    bundle = Bundle.open(ranker[2])
    nodes = lower_bundle(bundle, "fp16", None).graph.nodes
    scales = [node.attrs["scale"] for node in nodes if node.op == "FusedAttention"]
    assert scales == pytest.approx([1 / 4, 1 / 8])
    check_ranker(ranker, open_torch_runtime(bundle, None, "fp16", compiles=False), 4e-3)


@pytest.mark.gpu
def test_the_ranker_compiles_in_16_bits(ranker, compiling, caplog):
    runtime = open_torch_runtime(Bundle.open(ranker[2]), 0, "fp16")
    assert isinstance(runtime, CompiledRuntime)
    check_ranker(ranker, runtime, 4e-3)
    assert "ONNX Runtime" not in caplog.text


@pytest.mark.parametrize(
    ("name", "dynamo"), [("DIN", False), ("BST", False), ("MMOE", False), ("DIN", True)]
)
def test_zoo_models_take_shared_inputs_unchanged(tmp_path, name, dynamo):
    source = rechub_models.export(name, tmp_path / "model.onnx", dynamo)
    names = [spec.name for spec in Bundle.open(to_bundle(source)[0]).manifest.inputs]
    shared = [each for each in ("user", "history") if each in names]
    bundle, conversion = to_bundle(source, shared=shared)
    assert plan_of(bundle).is_stacked and " 0 of " not in conversion.sharing
    requests = []
    for rows in (4, 1, 40):
        inputs = rechub_models.rows_for(rows, rows)
        requests.append({each: inputs[each][: 1 if each in shared else rows] for each in names})

    def expected_of(request):
        rows = len(request["item"])
        return run_original(source, request | {n: request[n].repeat(rows, 0) for n in shared})

    for runtime in ("onnxruntime", "torch"):
        check_requests(hotrow.load(bundle, runtime), requests, expected_of)


def test_a_request_of_no_candidates_gets_no_scores(tmp_path):
    case, random = CASES["attention"], np.random.default_rng(0)
    source, bundle, _ = case.convert(tmp_path)
    requests = [case.request(random, rows) for rows in (0, 3, 0)]
    first, second, third = hotrow.load(bundle, "onnxruntime").predict_many(requests)
    assert first["y"].shape == third["y"].shape == (0, 1)
    assert_close(second, case.expected(source, requests[1]))


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_bad_request_names_its_fault(tmp_path, runtime):
    case = CASES["attention"]
    model = hotrow.load(case.convert(tmp_path)[1], runtime)
    request = case.request(np.random.default_rng(0), 3)
    with pytest.raises(hotrow.HotrowError, match=r"input user: found shape \[3\], expected \[1\]"):
        model.predict(request | {"user": np.arange(3)})
    with pytest.raises(hotrow.HotrowError, match="candidates, expected at most"):
        model.predict(request | {"item": np.zeros(MOST_CANDIDATES + 1, np.int64)})


def test_the_command_reports_the_work_that_moved_and_verify_checks_it(tmp_path):
    source, out = CASES["attention"].convert(tmp_path)[0], tmp_path / "out"
    convert = ("convert", source, "--out", out, "--min-rows=100")
    printed = cli(*convert, "--shared", "user, history")
    assert "128 of each row's 496 multiplications (26%) and 7 of its 8 lookups" in printed
    cli("verify", out, "--against", source)
    assert "found 'histroy', expected one of user, history" in hotrow_error(
        *convert, "--shared=histroy"
    )
    assert "nothing holds the candidates" in hotrow_error(*convert, "--shared=user,history,item")
