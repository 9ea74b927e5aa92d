"""A converted ranker on a real server: ranking, live changes to its items, and other commands."""

import asyncio
import json
import subprocess

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc
import tritonclient.http

import hotrow
from hotrow import HotrowError
from hotrow.benchmarks.models.own_bundle import own_bundle
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.client.transports import http
from hotrow.graph_surgery.convert import convert
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.tuning.workload import cut_into_requests, workload
from support import cli
from support.catalogues import (
    ITEMS,
    item_features,
    joined,
    ranker_catalogue,
    save_ranker,
    scores_row_by_row,
    write_parquet,
)
from support.graphs import run_original, save_model, weights
from support.serving import scrape, traffic
from support.waiting import eventually

USER = {"user": 7, "history": [3, 1, 4, 159]}
CATALOGUE = ranker_catalogue()
FEATURES = {f"f{n}": weights(1000, seed=n) for n in range(20)}


def named_bundle(source, name, catalogue=None, **options):
    if catalogue:
        path = write_parquet(source.with_name(f"{name}.parquet"), catalogue)
        options |= {"items": path, "item_key": "item"}
    with writing_bundle(source.with_name(name)) as draft:
        convert(source, draft, name=name, cache_fraction=0.2, **options)
    return source.with_name(name)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_ranker(tmp_path_factory.mktemp("ranker"))


@pytest.fixture(scope="module")
def address(source, tmp_path_factory):
    ensure_triton()
    shared = list(USER)
    folders = [
        named_bundle(source, "ranker", CATALOGUE, shared=shared),
        named_bundle(source, "changing", CATALOGUE, shared=shared),
        named_bundle(source, "by_row", CATALOGUE),
        named_bundle(source, "no_catalogue", shared=shared),
    ]
    wide = f"""(int64[N, 50] history, int64[N] item, {", ".join(f"float[N] {f}" for f in FEATURES)})
        => (float[N] total, float[N, 2] pair) {{
        rows = Gather(t, history) most = ReduceMax<axes = [1], keepdims = 0>(rows)
        column = Unsqueeze(f0, one) pair = Mul(most, column)
        total = Sum({", ".join(FEATURES)}) }}"""
    model = save_model(tmp_path_factory.mktemp("wide"), wide, t=weights(9, 2), one=np.array([1]))
    folders.append(
        named_bundle(model, "wide", {"item": np.arange(1000)} | FEATURES, shared=["history"])
    )
    scaled = "(int64[N] k, float s) => (float[N, 4] y) { rows = Gather(t, k) y = Div(rows, s) }"
    model = save_model(tmp_path_factory.mktemp("scalar"), scaled, t=weights(9, 4))
    folders.append(named_bundle(model, "scalar"))
    text = """(int64[U] user, int64[U, C] item, float[U, C] price) => (float[U, C] y) {
        liking = Gather(t, user) y = Mul(price, liking) }"""
    model = save_model(tmp_path_factory.mktemp("grid"), text, t=weights(9, 1))
    folders.append(named_bundle(model, "grid", {"item": np.arange(1000), "price": FEATURES["f0"]}))
    text = """(int64[V] seen_values, int64[N] seen_lengths, int64[N] item) => (float[N] y) {
        total = ReduceSum<keepdims = 0>(seen_values) each = Mul(seen_lengths, total)
        real = Cast<to = 1>(each) weight = Gather(t, item) y = Mul(real, weight) }"""
    model = save_model(tmp_path_factory.mktemp("jagged"), text, t=weights(9))
    folders.append(named_bundle(model, "jagged"))
    options = ServeOptions(Address.unused(), drain_seconds=0)
    with serving([Bundle.open(folder) for folder in folders], options) as server:
        yield server.address


@pytest.fixture
def client(address):
    with hotrow.Client(address.url, "ranker") as client:
        yield client


def assert_ranks(ranking, ids, scores, top_k=None):
    best = np.argsort(-scores, kind="stable")[:top_k]
    np.testing.assert_allclose(ranking.scores, scores[best], atol=1e-4)
    score_of = dict(zip(np.asarray(ids).tolist(), scores, strict=True))
    assert len(set(ranking.ids.tolist())) == len(best)
    np.testing.assert_allclose(ranking.scores, [score_of[i] for i in ranking.ids], atol=1e-4)


@pytest.mark.parametrize("model", ["ranker", "by_row"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_rank_gives_the_source_models_scores_best_first(address, source, model, protocol):
    url = address.url if protocol == "http" else f"grpc://{address.host}:{address.grpc_port}"
    ids = list(range(ITEMS))
    expected = scores_row_by_row(source, CATALOGUE, USER, ids)
    with hotrow.Client(url, model) as client:
        assert_ranks(client.rank(USER, candidates=ids), ids, expected)
        arrays = {"user": np.array([7]), "history": np.array([USER["history"]], np.int32)}
        best = asyncio.run(client.rank_async(arrays, candidates=np.array(ids), top_k=20))
        assert_ranks(best, ids, expected, 20)
        best_ids, scores = client.rank(USER, pd.Series(ids, index=ids[::-1]), 1000)
        assert best_ids[0] == expected.argmax() and len(scores) == ITEMS


def test_candidates_may_bring_their_own_features(address, source):
    ids = np.arange(40, 0, -1)
    expected = scores_row_by_row(source, CATALOGUE, USER, ids)
    columns = joined(CATALOGUE, ids)
    frame = pd.DataFrame({name: array.tolist() for name, array in columns.items()})
    with hotrow.Client(address.url, "no_catalogue") as client:
        assert_ranks(client.rank(USER, columns), ids, expected)
        assert_ranks(client.rank(USER, frame), ids, expected)
        with pytest.raises(HotrowError, match="shared lacks item, genres, brand"):
            client.rank(USER, ids)


def test_models_of_users_by_candidates_and_with_jagged_inputs_rank_too(address):
    ids = [8, 2, 5]
    with hotrow.Client(address.url, "grid") as client:
        assert_ranks(client.rank({"user": 3}, ids), ids, FEATURES["f0"][ids] * weights(9, 1)[3])
    with hotrow.Client(address.url, "jagged") as client:
        assert_ranks(client.rank({"seen": [1, 4]}, ids), ids, weights(9)[ids] * 2 * 5 * 3)


def test_a_model_trained_row_by_row_ranks_raw_values(server, fixtures):
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    frame = pd.read_csv(fixtures / "rows.tsv", sep="\t", names=names, dtype=str)
    ids, user = frame["C3"].dropna().unique().tolist(), frame.iloc[0].drop("C3").to_dict()
    with hotrow.Client(server.address.url, "fixture") as client:
        expected = client.predict(pd.DataFrame({"C3": ids}).assign(**user))["output_1"][:, 0]
        assert len(set(expected)) > 1
        assert_ranks(client.rank(user, ids), ids, expected)
        assert_ranks(asyncio.run(client.rank_async(user, {"C3": ids})), ids, expected)


def test_unknown_items_are_counted(client, address):
    def counted():
        samples = [s for s in scrape(address) if s.name == "hotrow_unknown_items_total"]
        return sum(sample.value for sample in samples if sample.labels["model"] == "ranker")

    before = counted()
    client.rank(USER, [1, ITEMS, 2, -5, 2**50])
    assert eventually(lambda: counted() - before) == 3


def test_ties_keep_their_order_and_unknown_items_come_last(client):
    ids = [2**40, 5, 350, 9, 7, -(2**63), 200]

    def rank(*scores):
        return client.rank(USER, ids, score=lambda _: np.array(scores))

    ranking = rank(9.0, 1, 8, np.nan, 1, 9, 2)
    assert ranking.ids.tolist() == [200, 5, 7, 9, 2**40, -(2**63), 350]
    assert ranking.found.tolist() == [True] * 4 + [False] * 3
    assert rank(0, 2**62, 0, -(2**63), 2**62 + 1, 0, 0).ids.tolist()[:4] == [7, 5, 200, 9]
    assert np.isfinite(client.rank(USER, ids).scores).all()
    assert client.rank(USER, []).ids.size == client.rank(USER, ids, top_k=0).ids.size == 0


@pytest.mark.parametrize(
    ("shared", "candidates", "options", "message"),
    [
        (USER | {"user": [1, 2]}, [1, 2], {}, "shared input user: found 2 rows, expected 1"),
        (USER | {"history": [1]}, [1], {}, r"history: found shape \[1, 1\], expected \[1, 4\]"),
        (USER | {"age": 3}, [1], {}, "the model has no input age"),
        ({"user": 7}, [1], {}, "shared lacks history, item"),
        (USER | {"item": 7}, [1], {}, "no candidate differs"),
        (USER, 7, {}, "expected a list of ids"),
        (USER, [1.5], {}, "input item: found float64"),
        (USER, {"item": [1], "user": [2]}, {}, "user is both in shared and in candidates"),
        (USER, [1], {"top_k": -1}, "top_k must be a whole number"),
        (USER, [1], {"score": "clicks"}, "the model has no output clicks"),
        (USER, np.zeros(1_000_001, int), {}, "expected at most 1,000,000"),
    ],
)
def test_a_bad_call_names_its_cause(client, shared, candidates, options, message):
    with pytest.raises(HotrowError, match=message):
        client.rank(shared, candidates, **options)


def test_500_candidates_with_20_features_take_at_most_8_kb(address, monkeypatch):
    sizes, send = [], http.HttpConnection._send

    def measured(connection, channel, message):
        if len(message) > 1:  # It has tensors.
            sizes.append(len(b"".join(message)))
        send(connection, channel, message)

    monkeypatch.setattr(http.HttpConnection, "_send", measured)
    ids, user = np.arange(0, 1000, 2), {"history": np.arange(50) % 9}
    with hotrow.Client(address.url, "wide", shared_memory=False) as client:
        assert_ranks(client.rank(user, ids), ids, sum(FEATURES.values())[ids])
        with pytest.raises(HotrowError, match=r"pair: found float32 \[500, 2\], expected one"):
            client.rank(user, ids, score="pair")
    assert 4000 < sizes[0] <= 8000


@pytest.mark.parametrize("triton", [tritonclient.http, tritonclient.grpc])
def test_tritonclient_sends_one_user_and_the_ids(address, source, triton):
    port = address.http_port if triton is tritonclient.http else address.grpc_port
    arrays = {name: np.array([value]) for name, value in USER.items()} | {
        "item": np.array([4, 350])
    }
    inputs = [
        triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    with triton.InferenceServerClient(f"{address.host}:{port}") as stock:
        reply = stock.infer("ranker", inputs)
    expected = scores_row_by_row(source, CATALOGUE, USER, [4, 350])
    np.testing.assert_allclose(reply.as_numpy("score")[:, 0], expected, atol=1e-4)
    assert reply.as_numpy("item_found").tolist() == [True, False]


def test_curl_sends_one_user_and_the_ids(address, source):
    tensors = {"user": ([1], [7]), "history": ([1, 4], USER["history"]), "item": ([2], [4, 350])}
    inputs = [
        {"name": name, "datatype": "INT64", "shape": shape, "data": data}
        for name, (shape, data) in tensors.items()
    ]
    command = ["curl", "-sS", "--noproxy", "*", f"{address.url}/v2/models/ranker/infer", "-d"]
    reply = json.loads(subprocess.check_output([*command, json.dumps({"inputs": inputs})]))
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    expected = scores_row_by_row(source, CATALOGUE, USER, [4, 350])
    np.testing.assert_allclose(outputs["score"], expected, atol=1e-4)
    assert outputs["item_found"] == [True, False]


@pytest.mark.parametrize("scalar", [2, np.float32(2), np.array(2.0), [2]])
def test_a_scalar_input_is_given_as_it_is_to_a_loaded_model(address, scalar):
    with hotrow.Client(address.url, "scalar") as client:
        found = client.predict({"k": np.arange(3), "s": scalar})["y"]
    np.testing.assert_allclose(found, weights(9, 4)[:3] / 2)


def test_items_change_and_are_added_all_at_once_under_traffic(address, source, tmp_path):
    bundle, ids = source.with_name("changing"), [5, 6, 350, 7]
    changes = item_features([350, 5, 7], seed=9)
    changed = {name: np.concatenate([CATALOGUE[name], changes[name]]) for name in CATALOGUE}
    before, after = (scores_row_by_row(source, c, USER, ids) for c in (CATALOGUE, changed))
    assert (np.abs(after - before) > 0.01).tolist() == [True, False, True, True]
    request = {name: [value] for name, value in USER.items()} | {"item": ids}

    def version():
        outputs = client.predict(request)
        scores, is_new = outputs["score"][:, 0], bool(outputs["item_found"][2])
        np.testing.assert_allclose(scores, after if is_new else before, atol=1e-4)
        return is_new

    with hotrow.Client(address.url, "changing") as client:
        with traffic(version) as versions:
            eventually(lambda: versions)
            path = write_parquet(tmp_path / "changes.parquet", changes)
            printed = cli.hotrow("update", bundle, "--items", path)
            assert "hotrow_items: logged version 1 (3 upserted, 0 deleted)\nserved after" in printed
            assert version() and not versions[0]
        cli.hotrow("verify", bundle, "--against", source, "--url", address.url)
        cli.hotrow("update", bundle, "--table", "hotrow_items", "--rollback", 0)
        assert not version()


def test_a_bad_update_changes_nothing(source, address, tmp_path):
    good = item_features([1, 2])
    for name, columns, message in (
        ("ranker", good | {"item": [2, 2]}, "the id 2 is repeated"),
        ("ranker", good | {"genres": [[1], [2]]}, "column genres, row 1: found shape [1]"),
        ("ranker", {"item": [1], "genres": [[1, 2, 3]]}, "found no column brand"),
        ("no_catalogue", good, "holds no catalogue"),
    ):
        path = write_parquet(tmp_path / "changes.parquet", columns)
        assert message in cli.hotrow_error("update", source.with_name(name), "--items", path)
        assert not list(source.with_name(name).rglob("updates.log"))


def test_rows_of_many_users_are_scored_as_one_request_for_each_run(
    client, address, source, tmp_path
):
    users = np.repeat([3, 4, 4, 3, 9], [5, 2, 3, 1, 20])
    histories = np.repeat(weights(5, 4).argsort(), [5, 2, 3, 1, 20], axis=0) + np.arange(4) * 9
    histories[5:7] += 100  # The same user with another history is another request.
    rows = {"user": users, "history": histories, "item": np.arange(31) * 11}
    expected = run_original(source, rows | joined(CATALOGUE, rows["item"]))["score"][:, 0]
    np.savez(tmp_path / "rows.npz", **rows)
    sent = client.statistics().requests
    for where in (
        ["--bundle", source.with_name("ranker")],
        ["--url", address.url, "--model=ranker"],
    ):
        cli.hotrow("score", tmp_path / "rows.npz", *where, "--out", tmp_path / "scores.csv")
        scores = pd.read_csv(tmp_path / "scores.csv")
        np.testing.assert_allclose(scores["score"], expected, atol=1e-4)
        assert scores["item_found"].tolist() == (rows["item"] < ITEMS).tolist()
    eventually(lambda: client.statistics().requests == sent + 5)
    frame = pd.DataFrame({name: array.tolist() for name, array in rows.items()})
    for outputs in (client.predict(frame), asyncio.run(client.predict_async(frame))):
        np.testing.assert_allclose(outputs["score"][:, 0], expected, atol=1e-4)


def test_made_up_requests_have_many_users_and_known_items(source, address):
    bundle = Bundle.open(source.with_name("ranker"))
    requests = cut_into_requests(workload(bundle, None), list(USER), 500)
    assert {item for request in requests for item in request["item"]} == set(range(ITEMS))
    assert len({request["user"].item() for request in requests}) > 10
    assert len({tuple(request["history"][0]) for request in requests}) > 50


@pytest.mark.slow
def test_tune_sends_whole_requests(source, tmp_path):
    bundle = named_bundle(source, "tuned", CATALOGUE, shared=list(USER))
    options = ("--p99-ms=500", "--seconds=0.05", "--runtime=onnxruntime", "--out", tmp_path)
    printed = cli.hotrow("tune", bundle, *options)
    assert "rows/s at p99" in printed and "under load" not in printed and "differs" not in printed
    assert "Each request has 500 of" in (tmp_path / "report.html").read_text()
    steps = json.loads((tmp_path / "perf_analyzer.json").read_text())["data"]
    shapes = {name: tensor["shape"] for name, tensor in steps[0].items()}
    assert shapes == {"user": [1], "history": [1, 4], "item": [500]}


def test_bench_times_whole_requests(source, address):
    results = list(own_bundle(Bundle.open(source.with_name("ranker")), None))
    assert [result.work for result in results[:2]] == [
        f"ranker, torch in fp32, {count} candidates" for count in (100, 500)
    ]
