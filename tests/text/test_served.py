"""Real models from the hub, through a real Triton, against their own libraries."""

import csv
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.features.encoding.encoder import encoding_of
from hotrow.pipelines.serving import serve_overrides
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.planning import deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow as cli
from support.long_run import IS_LONG_RUN
from support.text import assert_batched, export
from support.waiting import eventually

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "gpt2": "distilbert/distilgpt2",
}
if IS_LONG_RUN:
    MODELS["squad"] = "distilbert/distilbert-base-cased-distilled-squad"
TEXTS = [
    "I loved every minute of it.",
    "",
    "  What a waste of an evening\n",
    "Ελληνικά, 中文 and हिन्दी 🎬",
    "nul\0inside",
    "It went on and on. " * 150,
]


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    """Exporting takes seconds for each layer, and two are enough to show a mix-up between them."""
    folder, name = tmp_path_factory.mktemp("generator"), MODELS["gpt2"]
    transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bundles(generator, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("text"), MODELS | {"gpt2": generator}
    return {name: export(model, folder / name, max_new_tokens=8) for name, model in models.items()}


@pytest.fixture(scope="module")
def server(bundles):
    ensure_triton()
    options = ServeOptions(Address.unused(), serve_overrides(), drain_seconds=0)
    with serving([Bundle.open(folder) for folder in bundles.values()], options) as running:
        yield running


@pytest.fixture(scope="module")
def sentences():
    return pytest.importorskip("sentence_transformers").SentenceTransformer(
        MODELS["minilm"], device="cpu"
    )


def predict(url, model, **inputs):
    with hotrow.Client(url, model) as client:
        return client.predict(inputs)


@pytest.mark.parametrize("name", MODELS)
def test_the_axis_analysis_proves_that_texts_can_be_batched(bundles, name):
    assert_batched(bundles[name])


@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_embeddings_match_sentence_transformers(server, sentences, url):
    found = predict(getattr(server.address, url), "minilm", text=TEXTS)["embedding"]
    assert ((found * sentences.encode(TEXTS)).sum(axis=1) >= 0.9999).all()
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, 1e-5)


def test_requests_of_different_lengths_share_batches(server, sentences):
    texts = ["word " * (1 + 13 * (i % 7)) + str(i) for i in range(96)]
    with (
        hotrow.Client(server.address.url, "minilm", join_calls=False) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        before = client.statistics()
        found = [
            out["embedding"][0] for out in pool.map(client.predict, ({"text": t} for t in texts))
        ]
        # Triton counts a request only after it has sent the reply.
        eventually(lambda: (client.statistics() - before).requests >= 96)
        work = client.statistics() - before
    assert (work.requests, work.mean_batch > 3) == (96, True)
    np.testing.assert_allclose(found, sentences.encode(texts), atol=1e-5)


def test_labels_match_the_pipeline(server):
    classify = transformers.pipeline("text-classification", MODELS["sst2"], device="cpu")
    expected, found = (
        classify(TEXTS, truncation=True),
        predict(server.address.url, "sst2", text=TEXTS),
    )
    assert found["label"].ravel().tolist() == [each["label"] for each in expected]
    assert {"POSITIVE", "NEGATIVE"} == set(found["label"].flat)
    np.testing.assert_allclose(found["score"].ravel(), [each["score"] for each in expected], 1e-4)


@pytest.mark.slow
def test_spans_match_transformers_and_a_long_context_is_read_to_its_end(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["squad"])
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(MODELS["squad"])
    context = "The café in Zürich opened in 1921. Its roof is made of green copper."
    questions = ["When did the café open?", "What is the roof made of?", "Where is the café?"]
    expected = []
    for question in questions:
        tokens = tokenizer(question, context, return_tensors="pt", return_token_type_ids=False)
        logits = model(**tokens)
        first, last = (tokens.token_to_chars(int(x.argmax())) for x in logits.values())
        expected.append(context[first.start : last.end])
    found = predict(server.address.url, "squad", question=questions, context=[context] * 3)
    assert found["answer"].ravel().tolist() == expected == ["1921", "green copper", "Zürich"]

    long = "Rain fell on the quiet hills all day. " * 120 + context
    found = predict(server.address.url, "squad", question=questions[:2], context=[long, ""])
    assert found["answer"].ravel().tolist() == ["1921", ""]
    assert long[found["start"][0, 0] : found["end"][0, 0]] == "1921"


def curl(server, model, texts):
    tensor = {"name": "text", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}
    address = f"http://{server.address.url}/v2/models/{model}/infer"
    with urllib.request.urlopen(address, json.dumps({"inputs": [tensor]}).encode()) as reply:
        return json.load(reply)["outputs"][0]["data"]


def test_generation_answers_json_as_transformers_does_and_a_bad_prompt_fails_alone(
    server, generator
):
    prompts = ["The quickest way to learn a language is", "", "東京", "Hello"]
    generate = transformers.pipeline("text-generation", generator, device="cpu")
    options = {"do_sample": False, "max_new_tokens": 8, "return_full_text": False}
    expected = [generate(prompt, **options)[0]["generated_text"] for prompt in prompts]
    assert len(set(expected)) == len(prompts)
    assert curl(server, "gpt2", prompts) == expected
    with ThreadPoolExecutor(5) as pool:
        *good, bad = [pool.submit(curl, server, "gpt2", [p]) for p in (*prompts, "long " * 2000)]
        assert [each.result()[0] for each in good] == expected
        assert b"tokens, expected at most 1016" in bad.exception().read()


def test_score_and_verify_through_the_server(server, bundles, tmp_path):
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "Text"), (7, 'Wonderful, "truly"'), (8, "Awful.\nNo.")])
    for way in ("--url", server.address.url, "--model", "sst2"), ("--bundle", bundles["sst2"]):
        cli("score", tmp_path / "reviews.csv", *way, "--out", tmp_path / "out.csv")
        rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
        assert [(row["id"], row["label"]) for row in rows] == [("7", "POSITIVE"), ("8", "NEGATIVE")]
    said = cli("verify", bundles["minilm"], "--url", server.address.url)
    assert f"minilm at {server.address.url}: loses" in said


@pytest.mark.slow
def test_an_item_that_nobody_clicked_gets_a_vector_on_a_live_server(
    server, bundles, sentences, real_data, tmp_path
):
    pytest.importorskip("tensorflow")
    movielens, text = real_data / "movielens", ("--id", "item_id", "--text", "movie_title")
    for name, rows, copy in ("inter", 3000, "clicks.tsv"), ("item", 300, "movies.tsv"):
        lines = (movielens / f"ml-100k.{name}").read_bytes().splitlines(keepends=True)
        (tmp_path / copy).write_bytes(b"".join(lines[: rows + 1]))
    cli(
        "text",
        "embed",
        tmp_path / "movies.tsv",
        *text,
        "--bundle",
        bundles["minilm"],
        "--out",
        tmp_path / "titles",
    )
    frozen = ("--frozen", f"item_id={tmp_path / 'titles'}")
    cli(
        "train",
        tmp_path / "clicks.tsv",
        "--label",
        "rating>=4",
        *frozen,
        "--epochs",
        1,
        "--out",
        tmp_path / "ranker",
    )
    (tmp_path / "new.csv").write_text("item_id,movie_title\n90001,The Last Lighthouse\n")
    served = ("--url", server.address.url, "--model", "minilm")
    cli("text", "embed", tmp_path / "new.csv", *text, *served, "--out", tmp_path / "fresh")
    vector = np.fromfile(tmp_path / "fresh" / "emb_vector", np.float32)
    np.testing.assert_allclose(vector, sentences.encode("The Last Lighthouse"), atol=1e-5)

    ranker = Bundle.open(tmp_path / "ranker")
    server.models.load(deploy_bundle(ranker, server.overrides, server.capabilities))
    rows = pa.table({"user_id": [196] * 2, "item_id": [90001, 90002], "timestamp": [881250949] * 2})
    with hotrow.Client(server.address.url, "ranker") as client:
        (before,) = client.predict(rows).values()
        assert before[0] == before[1]
        cli("update", ranker.folder, "--table", "frozen-item_id", "--delta", tmp_path / "fresh")
        eventually(lambda: next(iter(client.predict(rows).values()))[0] != before[0])
        (after,) = client.predict(rows).values()
    assert after[1] == before[1]
    fresh = hotrow.load(ranker.folder, "onnxruntime").predict(encoding_of(ranker).encode(rows))
    np.testing.assert_allclose(after, *fresh.values(), atol=1e-4)
