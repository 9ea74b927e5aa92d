"""The models of torch-rechub and TorchRec, from the live module to a bundle and an engine."""

import re
from pathlib import Path

import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.engine.build import build_engine
from support import zoo

SAMPLE = ["GRU4Rec"]
REFUSED = {
    "DIEN": r"cannot trace its forward at dien\.py:\d+: Python code branches",
    "MIND": "draws random numbers",
    "NARM": r"cannot trace layer gru at narm\.py",
}
FIXED_BATCH = ["SASRec", "YoutubeSBC"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch_rechub", "ignore::FutureWarning")


def in_the_manual():
    """Map each model in the manual's table to its other cells."""
    page = (Path(__file__).parents[1] / "docs" / "pytorch.md").read_text()
    rows = re.findall(r"^\| (.*) \|$", page.partition("## Tested models")[2], re.MULTILINE)
    cells = [row.split(" | ") for row in rows[1:]]
    return {name: others for names, *others in cells for name in names.split(", ")}


def test_every_model_is_tried_and_is_in_the_manual():
    from torch_rechub.models import generative, matching, multi_task, ranking

    theirs = [name for each in (generative, matching, multi_task, ranking) for name in each.__all__]
    ours = {*zoo.CONVERTED, *REFUSED, *FIXED_BATCH}
    assert {name.removesuffix("Model") for name in theirs} <= ours == set(in_the_manual())


@pytest.mark.parametrize(
    "name",
    [
        name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow)
        for name in zoo.CONVERTED
    ],
)
def test_a_model_matches_pytorch_and_gets_an_engine(tmp_path, name):
    report = zoo.write(name, tmp_path)
    assert in_the_manual()[name][1].startswith("no" if report.conversion.why_unbatched else "yes")
    for runtime in ("onnxruntime", "torch"):
        zoo.check(tmp_path, hotrow.load(tmp_path / "bundle", runtime), 2e-5)
    pytest.importorskip("tensorrt_rtx_bindings")
    assert build_engine(Bundle.open(tmp_path / "bundle"), precision="fp16").precision == "fp16"


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_traced_is_refused(tmp_path, name):
    with pytest.raises(hotrow.HotrowError, match=f"{name}: .*{REFUSED[name]}"):
        zoo.write(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIXED_BATCH)
def test_a_model_whose_code_fixes_the_batch_takes_only_that_size(tmp_path, name):
    model, arguments_for = zoo.build(name)
    with pytest.warns(UserWarning, match="its code fixes axis 0"):
        hotrow.convert(model, arguments_for(4), out=tmp_path / "b", min_rows=1)
    with pytest.raises(hotrow.HotrowError, match=r"expected \[4"):
        hotrow.load(tmp_path / "b", "onnxruntime").predict(arguments_for(5))
