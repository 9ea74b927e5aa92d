"""Everything around the text models, on tiny ones."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.client.status import read_status
from hotrow.pipelines.engine import build_bundle_engine
from hotrow.pipelines.serving import serve_overrides
from hotrow.pipelines.text import ExportOptions, export_model
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.planning import deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.tuning import tune as tuning
from hotrow.serving.tuning.search import Budget
from hotrow.serving.tuning.workload import workload
from hotrow.text.description import Description
from hotrow.text.files import read_texts
from hotrow.text.quality import Reference, verify_text
from hotrow.text.source import SourceText
from hotrow.text.triton.ensemble import text_ensemble_of
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, operators
from support.tables import merge_json
from support.text import assert_batched, export, tiny_model
from support.waiting import eventually

CLASSIFIER = "BertForSequenceClassification"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("source"), CLASSIFIER)


@pytest.fixture(scope="module")
def classifier(source, tmp_path_factory):
    return export(source, tmp_path_factory.mktemp("text") / "tiny")


@pytest.fixture(scope="module")
def ways(source, classifier):
    return (
        hotrow.load(classifier, "onnxruntime"),
        SourceText.load(str(source)),
        Description.of(classifier),
    )


@given(st.lists(st.text(max_size=200) | st.text("ab c", min_size=150), min_size=1, max_size=4))
def test_any_texts_score_as_in_the_source_library(ways, texts):
    loaded, library, description = ways
    found, expected = loaded.predict({"text": texts}), library.predict({"text": texts}, description)
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)


@pytest.mark.parametrize("text", [[7], [None], ["\ud800"], [b"\xff"], [["a", "b"]]])
def test_what_is_no_text_is_refused(ways, text):
    with pytest.raises(HotrowError, match="input text: found"):
        ways[0].predict({"text": text})


@pytest.mark.parametrize(
    "architecture", [CLASSIFIER, "BertForQuestionAnswering", "GPT2LMHeadModel"]
)
def test_the_torch_runtime_in_each_precision(tmp_path, classifier, architecture, device):
    is_made = architecture == CLASSIFIER
    folder = (
        classifier if is_made else export(tiny_model(tmp_path / "m", architecture), tmp_path / "b")
    )
    assert_batched(folder)
    description, reference = Description.of(folder), hotrow.load(folder, "onnxruntime")
    texts = {"text": ["a cab", "", "zebras graze at dusk"]}
    inputs = (
        {"question": ["who?"] * 3, "context": [t * 9 for t in texts["text"]]}
        if description.task == "answer"
        else texts
    )
    runtime, expected = hotrow.load(folder, "torch", device=device), reference.predict(inputs)
    for _ in range(3):  # A shape that recurs is captured.
        for name, found in runtime.predict(inputs).items():
            if found.dtype.kind == "f":
                np.testing.assert_allclose(found, expected[name], atol=1e-4)
            else:
                assert found.tolist() == expected[name].tolist()
    if is_made:
        halves = hotrow.load(folder, "torch", device=device, precision="fp16").predict(inputs)
        assert 0 < np.abs(halves["probabilities"] - expected["probabilities"]).max() < 0.01


@pytest.mark.slow
def test_int8_builds_and_verify_reports_its_loss_and_fails_past_the_limit(source, tmp_path):
    (tmp_path / "texts.txt").write_text("a cab\n\nzebras graze at dusk, and sleep\nwhy?\n")
    said = cli(
        "text",
        "export",
        source,
        "--task",
        "embed",
        "--int8",
        tmp_path / "texts.txt",
        "--out",
        tmp_path / "b",
    )
    assert "to embed in INT8" in said
    assert_batched(tmp_path / "b")
    assert operators(tmp_path / "b").count("QuantizeLinear") >= 5
    bundle = Bundle.open(tmp_path / "b")
    first, second, *_ = verify_text(
        bundle, str(source), False, tmp_path / "texts.txt", None, [], None
    )
    assert all(1e-7 < loss.mean < 0.03 and loss.texts == 3 for loss in (first, second))
    said = hotrow_error("verify", bundle.folder, "--tolerance", 1e-7)
    assert all(part in said for part in ("1 - cosine", "expected at most 1e-07", "The worst text"))
    pytest.importorskip("tensorrt_rtx_bindings")
    assert build_bundle_engine(bundle, precision="fp16").shapes["input_ids"].max == [128, 96]


def test_verify_fails_against_another_model_and_on_a_changed_tokeniser(classifier, tmp_path):
    other = tiny_model(tmp_path / "other", CLASSIFIER, seed=1)
    with pytest.raises(HotrowError, match=r"expected at most 0\.0001"):
        list(verify_text(Bundle.open(classifier), str(other), False, None, None, [], None))
    copy = shutil.copytree(classifier, tmp_path / "copy")
    (copy / "tokenizer.json").write_text("{}")
    with pytest.raises(HotrowError, match=r"tokenizer\.json: changed since"):
        Bundle.open(copy).verify_checksums()


def test_models_that_cannot_be_used_get_a_cause_and_their_code_is_not_run(source, tmp_path):
    own = shutil.copytree(source, tmp_path / "own")
    (own / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    merge_json(own / "config.json", model_type="own", auto_map={"AutoConfig": "code.Config"})
    modules = shutil.copytree(source, tmp_path / "modules")
    (modules / "modules.json").write_text(
        '[{"idx": 0, "name": "0", "path": "", "type": "code.Module"}]'
    )
    for folder, cause in [
        (own, "pass --trust-remote-code"),
        (modules, "pass --trust-remote-code"),
        (
            tiny_model(tmp_path / "bare", "BertForMaskedLM"),
            "found BertForMaskedLM, expected a model for",
        ),
        (tmp_path / "missing", "cannot load it as a folder or a Hugging Face model"),
    ]:
        with pytest.raises(HotrowError, match=cause):
            export(folder, tmp_path / "b")
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", b"caf\xe9\n", "byte 3: expected UTF-8"),
        ("t.txt", b"\n \n", "found no texts"),
        ("t.csv", b"id,title\n1,a\n", "found 0 columns named text"),
        ("t.csv", b"id,text\n1,a\n2,b\n3,caf\xe9\n", "UTF-8"),
    ],
)
def test_bad_files_of_texts(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(HotrowError, match=cause):
        read_texts(tmp_path / name, ["text"], 10)


def test_an_export_keeps_the_old_bundle_if_it_has_updates_or_the_new_one_is_wrong(
    source, classifier, tmp_path
):
    out = shutil.copytree(classifier, tmp_path / "tiny")
    log = Bundle.open(out).table_folder(0) / "updates.log"
    hotrow.write_delta(tmp_path / "delta", [1], np.ones((1, 32), np.float32))
    cli("update", out, "--table", log.parent.name, "--delta", tmp_path / "delta")
    with pytest.raises(HotrowError, match="--discard-updates"):
        export_model(str(source), out, ExportOptions())
    with pytest.raises(HotrowError, match="expected at most -1"):
        export_model(str(source), out, ExportOptions(discard_updates=True, tolerance=-1))
    assert log.exists()
    export_model(str(source), out, ExportOptions(discard_updates=True))
    assert not log.exists()


def test_version_1_of_a_text_bundle_opens_and_keeps_its_answers(fixtures):
    bundle = Bundle.open(fixtures / "text_v1")
    assert bundle.verify_checksums() == 8
    assert_batched(bundle.folder)
    assert next(Reference.stored_in(bundle).check_runtimes(bundle, [])).worst < 1e-5


def test_a_version_is_replaced_under_traffic_and_its_steps_go(classifier, fixtures, device):
    ensure_triton()
    texts, answers, stop = {"text": ["a cab", "zebra"]}, [], threading.Event()
    versions = [Bundle.open(folder) for folder in (classifier, fixtures / "text_v1")]
    expected = [
        hotrow.load(each.folder, "onnxruntime").predict(texts)["score"] for each in versions
    ]
    with (
        serving(
            versions[:1], ServeOptions(Address.unused(), serve_overrides(), drain_seconds=0)
        ) as server,
        hotrow.Client(server.address.url, retries=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):

        def ask():
            while not stop.is_set():
                answers.append(client.predict(texts)["score"])

        asking = pool.submit(ask)
        try:
            server.models.load(deploy_bundle(versions[1], server.overrides, server.capabilities))
        finally:
            stop.set()
        asking.result()
        assert_close({"score": client.predict(texts)["score"]}, {"score": expected[1]}, 1e-4)
        eventually(lambda: read_status(server.address.url)[0]["metrics"]["batch_size"])
        (status,) = read_status(server.address.url)
        assert status["metrics"]["request_seconds"]["total"] and status["metrics"]["tables"]
        ready = {model["name"] for model in server.triton.index() if model.get("state") == "READY"}
    assert ready == {"tiny", "tiny.2.tokenise", "tiny.2.model", "tiny.2.answer"}
    assert np.allclose(answers[0], expected[0], atol=1e-4)
    assert all(any(np.allclose(found, e, atol=1e-4) for e in expected) for found in answers)


def test_ctrl_c_during_a_load_stays_an_interrupt(fixtures):
    ensure_triton()
    with serving([], ServeOptions(Address.unused(), serve_overrides(), drain_seconds=0)) as server:
        deployment = deploy_bundle(
            Bundle.open(fixtures / "text_v1"), server.overrides, server.capabilities
        )
        answers = mock.Mock(wraps=server.triton._answers)
        answers.readline.side_effect = [KeyboardInterrupt, *[mock.DEFAULT] * 99]
        with (
            mock.patch.object(server.triton, "_answers", answers),
            pytest.raises(KeyboardInterrupt),
        ):
            server.models.load(deployment)


def test_tuning_sends_texts_and_checks_the_answers(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "candidates", lambda *_: iter([]))
    bundle, goal = Bundle.open(classifier), tuning.Goal(Budget(2000, 0.1), 1, 0.005)
    outcome = tuning.tune(
        bundle,
        serve_overrides(),
        workload(bundle, None, text_ensemble_of(bundle)),
        goal,
        tmp_path / "rows.json",
    )
    assert outcome.baseline.rate > 0
    assert "Waterproof hiking boots" in (tmp_path / "rows.json").read_text()


def test_a_tokeniser_that_cuts_the_start_of_a_long_text(source, tmp_path):
    settings = shutil.copytree(source, tmp_path / "source") / "tokenizer_config.json"
    merge_json(settings, truncation_side="left")
    bundle, texts = export(settings.parent, tmp_path / "left"), {"text": ["a " * 120 + "z q " * 60]}
    found = hotrow.load(bundle, "onnxruntime").predict(texts)
    expected = SourceText.load(str(settings.parent)).predict(texts, Description.of(bundle))
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)


def test_only_a_line_break_ends_a_text(tmp_path):
    (tmp_path / "texts.txt").write_bytes("a\u2028b\fc\r\nd\re\n".encode())
    found = read_texts(tmp_path / "texts.txt", ["text"], 9)["text"]
    assert found.ravel().tolist() == ["a\u2028b\fc", "d", "e"]
