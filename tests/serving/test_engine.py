import shutil

import pytest

from hotrow import HotrowError
from hotrow.hps_config.bundle import Bundle
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.record import read_engine_record
from support.cli import hotrow
from support.graphs import save_model, to_bundle, weights

pytest.importorskip("tensorrt_rtx_bindings")


def test_a_real_engine_holds_both_plugins_and_the_bundles_id_but_no_path(bundle):
    assert "for batches of 1 to 256" in hotrow(
        "engine", bundle, "--max-batch", 256, "--opt-batch", 32
    )
    opened, plan = Bundle.open(bundle), (bundle / "model.plan").read_bytes()
    assert all(text.encode() in plan for text in ("HPS_TRT", "HPS_DOT_TRT", opened.manifest.id))
    assert bytes(bundle) not in plan
    assert read_engine_record(opened).max_batch == 256
    (bundle / "model.plan").write_bytes(plan[:-1])
    with pytest.raises(HotrowError, match="found checksum"):
        read_engine_record(opened)


def test_a_version_1_record_is_read_and_tied_to_its_bundle(bundle, fixtures, tmp_path):
    source = save_model(
        tmp_path, "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }", t=weights(9, 4)
    )
    other, _ = to_bundle(source, tmp_path / "other")
    for folder in (bundle, other):
        shutil.copy(fixtures / "engine_v1.json", folder / "engine.json")
        (folder / "model.plan").touch()
    assert read_engine_record(Bundle.open(bundle)).flavour == "tensorrt"
    with pytest.raises(HotrowError, match="found an engine for bundle"):
        read_engine_record(Bundle.open(other))


def test_a_failed_build_gives_the_cause_and_keeps_the_old_engine(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { x = Gather(t, k) y = ai.onnx.ml.Binarizer(x) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4)))
    (bundle / "model.plan").write_text("old")
    with pytest.raises(HotrowError, match=r"(?s)could not build.*Binarizer"):
        build_engine(Bundle.open(bundle))
    assert (bundle / "model.plan").read_text() == "old"
