import json

import numpy as np
import pytest

from hotrow import HotrowError, load
from hotrow.bundle.bundle import Bundle, check_bundle_target, writing_bundle
from hotrow.bundle.signature import TensorSpec
from support.cli import hotrow, read_scores


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_a_version_1_bundle_still_gives_its_scores(bundle, fixtures, tmp_path):
    assert Bundle.open(bundle).verify_checksums() == 6
    hotrow("score", fixtures / "rows.tsv", "--bundle", bundle, "--out", tmp_path / "out.csv")
    expected = read_scores(fixtures / "scores_v1.csv")
    np.testing.assert_allclose(read_scores(tmp_path / "out.csv"), expected, atol=1e-5)


def test_a_later_version_asks_for_an_upgrade(bundle):
    edit(bundle / "manifest.json", lambda data: data.update(format_version=4, tables="anything"))
    with pytest.raises(HotrowError, match="found 4, expected at most 3; upgrade hotrow"):
        Bundle.open(bundle)


def test_the_cache_may_be_tuned_but_not_what_decides_scores(bundle):
    edit(bundle / "hps.json", lambda data: data["models"][0].update(gpucacheper=0.9))
    assert Bundle.open(bundle).config.gpucacheper == 0.9
    edit(
        bundle / "hps.json", lambda data: data["models"][0].update(default_value_for_each_table=[1])
    )
    with pytest.raises(HotrowError, match=r"default_value_for_each_table: found \[1.0, 0.0\]"):
        Bundle.open(bundle)


def test_a_table_cannot_lie_outside_its_bundle(bundle):
    edit(bundle / "hps.json", lambda data: data["models"][0].update(sparse_files=["../a", "../b"]))
    with pytest.raises(HotrowError, match="sparse_files"):
        Bundle.open(bundle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"categorical_features": np.ones((2, 25), int)},
            r"found shape \[2, 25\], expected \[-1, 26\]",
        ),
        ({"categorical_features": np.ones((2, 26))}, "found float64, expected int64"),
        ({"numerical_features": np.ones((3, 13))}, "2 in categorical_features, 3 in numerical"),
        ({"extra": [1]}, "found .*'extra'.*, expected"),
    ],
)
def test_wrong_inputs_are_named(bundle, change, cause):
    inputs = {"categorical_features": np.ones((2, 26), int), "numerical_features": np.ones((2, 13))}
    with pytest.raises(HotrowError, match=cause):
        Bundle.open(bundle).manifest.conform(inputs | change)


def test_a_key_is_never_truncated():
    spec = TensorSpec(name="k", dtype="int32", shape=[-1])
    assert spec.conform([-5, 2**31 - 1]).tolist() == [-5, 2**31 - 1]
    with pytest.raises(HotrowError, match="found 4294967301, expected values that fit int32"):
        spec.conform([1, 5 + 2**32])


def test_a_version_2_bundle_opens_and_scores(fixtures):
    """Row i is [2i, 2i + 1] in the table of bags, and a hundred times that in the other."""
    opened = Bundle.open(fixtures / "bundle_v2")
    assert (opened.verify_checksums(), opened.manifest.is_batched) == (5, False)
    inputs = {"keys": [0, 5, 2], "offsets": [0, 2], "item": [1, -1]}
    found = load(opened.folder, "onnxruntime").predict(inputs)
    assert found["score"].tolist() == [[205, 306], [604, 705]]


def test_a_version_3_bundle_opens_and_scores(fixtures):
    opened = Bundle.open(fixtures / "bundle_v3")
    assert (opened.manifest.format_version, opened.verify_checksums()) == (3, 5)
    inputs = {"keys": [0, 5, 2], "offsets": [0, 2], "item": [1, -1]}
    found = load(opened.folder, "onnxruntime").predict(inputs)
    assert found["score"].tolist() == [[205, 306], [604, 705]]


def test_a_version_3_ranking_bundle_opens_and_scores(fixtures):
    found = load(fixtures / "ranking_v3", "onnxruntime").predict({"user": [1], "item": [2, 1, 3]})
    assert {name: array.tolist() for name, array in found.items()} == {
        "y": [[905, 503], [505, 303], [1305, 703]],
        "code_out": [-5, 2**62 + 1, 0],
        "price_out": [1e20, 0.1, 0],
        "item_found": [True, True, False],
    }


def test_an_update_log_is_deleted_only_on_request(bundle):
    log = bundle / "tables" / "linear" / "updates.log"
    with pytest.raises(HotrowError, match="--discard-updates"), writing_bundle(bundle):
        log.write_text("an update that arrives during training")
    with pytest.raises(HotrowError, match="--discard-updates"):
        check_bundle_target(bundle)
    assert log.exists()
    with writing_bundle(bundle, discard_updates=True) as draft:
        (draft / "model.onnx").touch()
    assert [path.name for path in bundle.iterdir()] == ["model.onnx"]
