""".pt2 files from torch.export.save."""

import json
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import hotrow
from hotrow.graph_surgery.importers.pytorch.archive import read_program
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import to_bundle
from support.live_models import assert_scores


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(20_000, 4), nn.Linear(4, 1)
        self.seen = nn.EmbeddingBag(30, 4, mode="mean")
        self.shift = torch.ones(4, device="cpu")

    def forward(self, item, user, temperature):
        rows = self.items(item) * self.seen(user["history"]) + self.shift.to(item.device)
        return self.head(rows).squeeze() / temperature, {"vector": rows}


def request(rows):
    return {"item": torch.arange(rows) * 500, "history": torch.randint(30, (rows, 3))}


def save(model, path, device="cpu"):
    item, history = (tensor.to(device) for tensor in request(4).values())
    shapes = {0: Dim.AUTO}, {"history": {0: Dim.AUTO}}, None
    program = torch.export.export(model, (item, {"history": history}, 2), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path


def assert_scores_as(model, bundle):
    for inputs in (request(1), request(33)):
        score, others = model(inputs["item"], inputs, 2)
        assert_scores(bundle, inputs, {"output_0": score.reshape(-1), **others})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = Ranker()
    return model, save(model, tmp_path_factory.mktemp("program") / "m.pt2")


def test_a_program_converts(saved, tmp_path):
    bundle, conversion = to_bundle(saved[1], tmp_path / "b")
    assert [table.name for table in conversion.moved] == ["items_weight", "seen_weight"]
    assert conversion.is_batched and conversion.pooled == 1
    assert_scores_as(saved[0], bundle)
    assert f"of {saved[1]}" in cli("verify", bundle, "--against", saved[1])


@pytest.mark.slow
def test_a_program_from_the_meta_device_takes_a_checkpoint(tmp_path):
    model, empty = Ranker(), Ranker().to("meta")
    path, out = save(empty, tmp_path / "m.pt2", "meta"), tmp_path / "b"
    said = hotrow_error("convert", path, "--out", out)
    assert "items.weight is on the meta device" in said and "--checkpoint" in said
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert f"of {path}" in cli("convert", path, "--out", out, "--checkpoint", tmp_path / "w.pt")
    assert_scores_as(model, out)
    assert f"{path}: found no table" in hotrow_error(
        "convert", path, "--dry-run", "--checkpoint", tmp_path / "w.pt", "--min-rows", 10**6
    )


def rewritten(source, target, member, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            text = old.read(name)
            new.writestr(name, change(text.decode("latin-1")) if name.endswith(member) else text)
    return target


@pytest.mark.parametrize(
    ("member", "old", "new", "cause"),
    [
        ("model.json", '"expr_str": "', '"expr_str": "{code} or ', "could run code"),
        ("model.json", '"expr_str": "', '"expr_str": "Max(\\"{code}\\") + ', "could run code"),
        ("model.json", "torch.ops.aten.mul.Tensor", "torch.load", "no tensor operator"),
        ("model.json", "torch.ops.aten.mul.Tensor", "_operator.call", "no tensor operator"),
        ("model.json", "aten.mul.Tensor", "aten.from_file.default", "no tensor operator"),
        ("model.json", '"name": "item"', '"name": "item={code}"', "could run code"),
        ("model.json", '"parameter_name": "', '"parameter_name": "\\"+{code}+\\"', "run code"),
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true', "pickled object"),
        ("weights_config.json", "20000", "20001", "ends inside a tensor"),
    ],
)
def test_code_in_a_file_is_refused(saved, tmp_path, member, old, new, cause):
    new = new.format(code=f"open('{tmp_path}/touched', 'w')")
    path = rewritten(saved[1], tmp_path / "m.pt2", member, lambda text: text.replace(old, new))
    with pytest.raises(hotrow.HotrowError, match=cause):
        read_program(path, None, (), None)
    assert not (tmp_path / "touched").exists()


def test_the_pickled_example_and_the_guards_are_never_read(saved, tmp_path):
    def with_guard(text):
        return json.dumps(json.loads(text) | {"guards_code": ["1 / 0"]})

    first = rewritten(saved[1], tmp_path / "a.pt2", "sample_inputs/model.pt", lambda _: "junk")
    program = read_program(
        rewritten(first, tmp_path / "b.pt2", "model.json", with_guard), None, (), None
    )
    assert (program.inputs, program.outputs) == (["item", "history"], ["output_0", "vector"])
    assert "1 / 0" not in program.program._guards_code


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:5000])
    for name in ("state.pt", "state.pt2"):
        torch.save(saved[0].state_dict(), tmp_path / name)
    for name, cause in [
        ("cut.pt2", "cannot read the program"),
        ("gone.pt2", "No such file"),
        ("state.pt2", "found 0 exported programs"),
        ("state.pt", "is a PyTorch checkpoint"),
    ]:
        with pytest.raises(hotrow.HotrowError, match=f"{name}.*{cause}"):
            to_bundle(tmp_path / name)
