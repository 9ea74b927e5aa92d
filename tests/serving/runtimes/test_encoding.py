"""The native input encoder: string ids, and the raw columns of a trained model."""

import json
import re
import shutil
import unicodedata
import urllib.error
import urllib.request

import numpy as np
import onnx
import pyarrow as pa
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.features.encoding.encoder import encoding_of
from hotrow.features.encoding.keys import keys_of
from hotrow.features.encoding.raw_columns import with_raw_columns
from hotrow.features.readers.ids import ROUNDED_ID
from hotrow.graph_surgery.importers.raw_inputs import RawInputs
from hotrow.plugin import _native
from hotrow.serving.backend._executor import InputEncoder
from hotrow.serving.runtimes.encoding import after_encoding
from hotrow.serving.triton.repository import planning
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from support.graphs import assert_close, save_model, to_bundle, weights
from support.serving import serve_command

TABLE = weights(50, 4)
WORDS = np.array([["tea", ""], ["é", "x" * 90], ["a\0b", "tea"]], object)
ROWS = {
    "item": ["1", " 2.0", "NULL", "3"],
    "user_id": [str(2**70 + 5), "", "Ame\u0301lie", str(2**70 + 7)],
    "tags": [["tag1", "", "", "", ""], [""] * 5, ["n/a", *["tag3"] * 3, "tag4"], ["tag2"] * 5],
    "price": [12.5, np.nan, -1e300, 0],
}


def hashing_bundle(folder, **options):
    """A model "m" that gives TABLE[farmhash(word) % 50] * scale, with no need for TensorFlow."""
    text = """(int64[N, 2] word, float[N, 1, 1] scale) => (float[N, 2, 4] y) {
        k = Mod(word, rows) r = Gather(t, k) y = Mul(r, scale) }"""
    model = onnx.load(source := save_model(folder, text, t=TABLE, rows=50))
    word = {"dtype": "string", "sources": [{"input": "word", "function": "farmhash"}]}
    RawInputs.model_validate({"by_name": {"word": word | {"examples": []}}}).record_in(model)
    onnx.save(model, source)
    return to_bundle(source, **options)[0]


def request(words, rows=None):
    scale = np.arange(1, (rows or len(words)) + 1, dtype=np.float32).reshape(-1, 1, 1)
    keys = np.vectorize(_native.farmhash, otypes=[np.int64])(words)
    return {"word": words, "scale": scale}, {"y": TABLE[keys % 50] * scale}


def as_columns(rows):
    return {
        name: np.array(v, object if name != "price" else float).reshape(4, -1)
        for name, v in rows.items()
    }


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_strings_in_process(tmp_path, runtime):
    model = hotrow.load(hashing_bundle(tmp_path, max_batch=2), runtime)
    inputs, expected = request(WORDS)
    assert_close(model.predict(inputs), expected)
    assert_close(model.predict(inputs | {"word": WORDS.tolist()}), expected)
    assert model.predict(request(WORDS[:0])[0])["y"].shape == (0, 2, 4)


def test_a_shared_string(tmp_path):
    model = hotrow.load(hashing_bundle(tmp_path, shared=["word"]), "onnxruntime")
    requests, expected = zip(request(WORDS[:1], 5), request(WORDS[1:2], 3), strict=True)
    for found, wanted in zip(model.predict_many(requests), expected, strict=True):
        assert_close(found, wanted)


def test_a_hashed_input_is_no_key_of_a_catalogue(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="--item-key: the model hashes word"):
        hashing_bundle(tmp_path, items=tmp_path / "items.parquet", item_key="word")


@pytest.mark.gpu
@pytest.mark.usefixtures("compiling")
def test_strings_in_compiled_code_on_a_gpu(tmp_path):
    bundle, (inputs, expected) = hashing_bundle(tmp_path), request(WORDS)
    assert_close(hotrow.load(bundle, "torch", device=0).predict(inputs), expected)
    with serve_command(tmp_path, bundle, "--runtime=torch") as (_, address):
        assert_close(hotrow.Client(f"{address.host}:{address.http_port}").predict(inputs), expected)


def test_only_the_native_backend_serves_strings(tmp_path, monkeypatch):
    bundle = Bundle.open(hashing_bundle(tmp_path))
    with pytest.raises(hotrow.HotrowError, match=r"only hotrow's native backend.*another machine"):
        deploy_bundle(bundle, ServeOverrides(), Capabilities())
    monkeypatch.setattr(planning, "why_not_compiled", lambda *_: "there is no compiler")
    deployment = deploy_bundle(bundle, ServeOverrides(), Capabilities(is_this_machine=True))
    assert (deployment.executor, deployment.is_native) == ("onnxruntime", True)
    assert "TensorRT cannot turn raw ids into keys" in deployment.explain()


def post(address, model, inputs):
    url = f"http://{address.host}:{address.http_port}/v2/models/{model}/infer"
    tensors = [
        {"name": n, "shape": a.shape, "datatype": "BYTES" if a.dtype == object else "FP64"}
        | {"data": a.ravel().tolist()}
        for n, a in inputs.items()
    ]
    with urllib.request.urlopen(url, json.dumps({"inputs": tensors}).encode()) as reply:
        return json.load(reply)["outputs"][0]["data"]


def test_a_server_takes_strings_and_raw_columns(tmp_path, fixtures):
    trained = shutil.copytree(fixtures / "trained_v2", tmp_path / "trained")
    name, columns = Bundle.open(trained).manifest.model, as_columns(ROWS)
    encoded = encoding_of(Bundle.open(trained)).encode(ROWS)
    (scores,) = hotrow.load(trained, "onnxruntime").predict(encoded).values()
    arguments = [hashing_bundle(tmp_path), trained, "--raw-columns", "--runtime=onnxruntime"]
    with serve_command(tmp_path, *arguments) as (_, address):
        inputs, expected = request(WORDS)
        grpc = f"{address.host}:{address.grpc_port}"
        for url in f"{address.host}:{address.http_port}", f"grpc://{grpc}":
            with hotrow.Client(url, "m") as client:
                assert_close(client.predict(inputs), expected)
        np.testing.assert_allclose(post(address, name, columns), scores.ravel(), rtol=1e-6)

        for change, cause in [
            ({"item": np.full((4, 1), "2.42E+05", object)}, "item, element 0: found '2.42E"),
            ({"item": columns["item"][:2]}, "batch size|expected the same rows in each"),
        ]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                post(address, name, columns | change)
            assert refusal.value.code == 400
            assert re.search(cause, refusal.value.read().decode())
        given = [
            triton.InferInput("word", [3, 2], "BYTES"),
            triton.InferInput("scale", [3, 1, 1], "FP32"),
        ]
        for each in given:
            each.set_data_from_numpy(inputs[each.name()])
        whole = given[0]._raw_content
        with triton.InferenceServerClient(grpc) as client:
            for damaged in whole[:-1], whole + b"\0\0\0\0", b"\xff\xff\xff\xff" + whole[4:]:
                given[0]._raw_content = damaged
                with pytest.raises(InferenceServerException, match="word"):
                    client.infer("m", given)
            given[0]._raw_content = whole
            np.testing.assert_allclose(client.infer("m", given).as_numpy("y"), expected["y"])


@given(st.lists(st.binary(max_size=5), min_size=1, max_size=4), st.data())
def test_damaged_strings_are_refused(texts, data):
    """An array of raw bytes stands for a caller's tensor, of any shape and contents."""
    spec = {"name": "s", "dtype": "string", "shape": [-1]}
    made = spec | {"dtype": "int64", "sources": [{"input": "s", "function": "farmhash"}]}
    encoder = InputEncoder(json.dumps({"raw_inputs": [spec], "graph_inputs": [made]}))
    texts[-1] += bytes(-sum(map(len, texts)) % len(texts))
    whole = bytearray(b"".join(len(text).to_bytes(4, "little") + text for text in texts))
    tensor = np.frombuffer(whole, f"V{len(whole) // len(texts)}")
    assert encoder.encode({"s": tensor})["s"].tolist() == list(map(_native.farmhash, texts))
    last = len(whole) - len(texts[-1]) - 4
    length = data.draw(st.integers(0, 2**32 - 1).filter(lambda n: n != len(texts[-1])))
    whole[last : last + 4] = length.to_bytes(4, "little")
    for damaged in tensor, np.zeros(len(texts), "V3"):
        with pytest.raises(hotrow.HotrowError, match="input s: its data does not match its shape"):
            encoder.encode({"s": damaged})


@pytest.fixture(scope="module")
def encode(fixtures):
    return after_encoding(with_raw_columns(Bundle.open(fixtures / "trained_v2")), dict)


def test_raw_columns_become_the_inputs_that_training_made(fixtures, encode):
    expected = encoding_of(Bundle.open(fixtures / "trained_v2")).encode(ROWS)
    assert_close(
        dict(sorted(encode(as_columns(ROWS)).items())), dict(sorted(expected.items())), 1e-7
    )
    short = as_columns(ROWS | {"tags": [["tag1"]] * 4})
    assert encode(short)["tags_keys"].tolist() == [expected["tags_keys"][0].tolist()] * 4
    for change, cause in [
        ({"price": np.full((4, 1), np.inf)}, "input price, element 0: expected a finite number"),
        ({"tags": np.empty((4, 0), object)}, "input tags: found no items"),
        ({"item": np.array([[b"\xff"]] * 4, object)}, "input item, element 0: expected UTF-8"),
    ]:
        with pytest.raises(hotrow.HotrowError, match=cause):
            encode(as_columns(ROWS) | change)


def test_a_model_of_the_first_format_only_trims_its_ids(bundle):
    encoding = encoding_of(Bundle.open(bundle))
    rows = {name.lower(): ["260.0", " NULL", "68fd1e64"] for name in encoding.id_columns}
    rows |= {column.name.lower(): [1e30, np.nan, -3] for column in encoding.dense_columns}
    expected = hotrow.load(bundle, "onnxruntime").predict(encoding.encode(rows))
    model = hotrow.load(bundle, "onnxruntime", raw_columns=True)
    assert_close(model.predict(pa.table(rows)), expected)


def test_a_converted_model_has_no_raw_columns(fixtures):
    with pytest.raises(hotrow.HotrowError, match="only a model from `hotrow train` has them"):
        hotrow.load(fixtures / "bundle_v2", "onnxruntime", raw_columns=True)


def test_every_id_gets_the_key_that_training_gives_it(encode):
    random = np.random.default_rng(0)
    numerals = [*"0000011259-,,. eE+", "000", ",123", "\xa0", "\u202f", "\t", "\x1c", "\u2003"]
    words = ["NULL", "n/A", "True", "fAlse", "?", "#REF!", "\\N", " ", "\u017f", "e\u0301", "1", ""]
    composed = [chr(n) for n in range(0x30000) if unicodedata.normalize("NFD", chr(n)) != chr(n)]
    composed = [each for each in composed if not 0xAC20 < ord(each) < 0xD780]
    parts = [part for each in composed[::7] for part in unicodedata.normalize("NFD", each)]
    marks = [*"a\u0301\u0323\u0307\u0338\u1100\u1161\u11a7\u11a8\uac00\u0b47\u0b3e\u0344\u1e0b"]
    ids = [*composed, *(unicodedata.normalize("NFD", each) for each in composed)]
    for pieces, most in (numerals, 7), (words, 3), (parts, 5), (marks, 6):
        chosen = random.integers(len(pieces), size=(4000, most))
        ids += ["".join(pieces[n] for n in row[: random.integers(most) + 1]) for row in chosen]
    ids += ["1e+05", "-2,4E+123", "1e+5", "12e+05", "1.e+05", "1,000.000", "1,000,00", "01,000"]

    def native(texts):
        rows = {"item": texts, "user_id": texts, "tags": [""] * len(texts)}
        columns = {name: np.array(v, object)[:, None] for name, v in rows.items()}
        return encode(columns | {"price": np.zeros((len(texts), 1))})["categorical_features"][:, 0]

    damaged = {
        text for text in ids if ROUNDED_ID.fullmatch(text.strip()) or text.strip() == "#REF!"
    }
    sound = [text for text in ids if text not in damaged]
    assert native(sound).tolist() == keys_of("item", pa.array(sound)).tolist()
    assert len(damaged) > 3
    for text in damaged:
        with pytest.raises(hotrow.HotrowError, match="expected an id"):
            native([text])


def test_a_vector_is_one_raw_input(tmp_path, fixtures):
    """Only the encoder runs here, so the graph need not take the wider input."""
    folder = shutil.copytree(fixtures / "trained_v2", tmp_path / "trained")
    features = json.loads((folder / "features.json").read_text())
    features["dense_columns"] += [{"name": "LOOK", "mean": n, "position": n} for n in range(3)]
    (folder / "features.json").write_text(json.dumps(features))
    bundle, rows = Bundle.open(folder), ROWS | {"look": weights(4, 3).astype(float).tolist()}
    raw = with_raw_columns(bundle)
    assert {spec.name: spec.shape for spec in raw.manifest.inputs}["look"] == [-1, 3]
    found = after_encoding(raw, dict)(raw.manifest.conform(rows | as_columns(ROWS)))
    expected = encoding_of(bundle).encode(rows)["numerical_features"]
    np.testing.assert_allclose(found["numerical_features"], expected, rtol=1e-6)
