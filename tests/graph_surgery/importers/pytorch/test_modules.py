"""Live PyTorch modules, through hotrow.convert."""

import collections
import dataclasses
import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.commands.convert import convert as command
from hotrow.common.errors import HotrowWarning
from support.graphs import operators
from support.live_models import assert_scores, bundle_of, export
from support.torch_models import Bag, TwoTower, WideAndDeep


class Model(nn.Module):
    """Scores `ids` with any function of itself and them."""

    def __init__(self, function, rows=50, width=4):
        super().__init__()
        self.items, self.head = nn.Embedding(rows, width), nn.Linear(width, 1)
        self.function = function

    def forward(self, ids):
        return self.function(self, ids)


def plain(model, ids):
    return model.head(model.items(ids))


def ids(*shape):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(sum(shape)))


def inputs_of(bundle):
    return {spec.name: spec.shape for spec in Bundle.open(bundle).manifest.inputs}


def test_the_keywords_are_the_commands_options():
    keywords = set(inspect.signature(hotrow.convert).parameters)
    assert keywords == {*inspect.signature(command).parameters, "example_inputs", "free_axes"}


def test_one_row_in_training_mode_gives_a_bundle_for_any_batch_and_length(tmp_path):
    model = TwoTower()
    before = {
        name: (tensor.data_ptr(), tensor.clone()) for name, tensor in model.named_parameters()
    }
    options = {"min_rows": 1, "free_axes": {"history": [1]}, "max_batch": 7}
    report = hotrow.convert(model, (ids(1), ids(1, 5)), out=tmp_path / "b", **options)
    assert "moved items_weight: 60 rows x 8" in str(report)
    assert report.agreement.reference == "TwoTower"
    assert report.conversion.is_batched
    assert model.training
    for name, tensor in model.named_parameters():
        assert tensor.data_ptr() == before[name][0] and tensor.equal(before[name][1])
    for rows, length in [(1, 1), (30, 9)]:
        request = {"item": ids(rows), "history": ids(rows, length)}
        assert_scores(tmp_path / "b", request, model(**request))
    assert __file__.encode() not in (tmp_path / "b" / "model.onnx").read_bytes()


@pytest.mark.slow
def test_inputs_and_outputs_are_named_after_keys_and_fields(tmp_path):
    @dataclasses.dataclass
    class Batch:
        user: dict
        item: dict
        pair: list

    class Nested(Model):
        def forward(self, batch, scale=1.0, unused=None):
            score = plain(self, batch.user["id"] + batch.item["id"] * batch.pair[1]).squeeze()
            pair = collections.namedtuple("Pair", "age twice")(batch.user["age"], score)
            return {"score": score * scale, "more": pair, "nothing": None}

    def batch(n):
        return Batch(
            {"id": ids(n) // 2, "age": torch.rand(n)}, {"id": ids(n) % 9}, [ids(n) % 2] * 2
        )

    model, given = Nested(None), batch(6)
    bundle, conversion = bundle_of(model, {"batch": batch(3), "scale": 2.0}, tmp_path)
    names = ["batch_user_id", "age", "batch_item_id", "pair_0", "pair_1"]
    assert list(inputs_of(bundle)) == names and conversion.is_batched
    request = dict(zip(names, [*given.user.values(), given.item["id"], *given.pair], strict=True))
    score = model(given)["score"]
    expected = {"score": 2 * score, "age_output": request["age"], "twice": score}
    assert_scores(bundle, request, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "weighted": True},
        {"mode": "mean"},
        {"mode": "sum", "include_last_offset": True},
        {"mode": "mean", "padding_idx": 3},
        {"mode": "sum", "padding_idx": 3, "weighted": True},
        {"mode": "max"},
    ],
    ids=str,
)
def test_embedding_bags_are_pooled_and_an_empty_one_gives_zeros(tmp_path, options):
    model, is_max = Bag(**options), options["mode"] == "max"
    bundle, conversion = bundle_of(model, model.inputs([2, 0, 1, 4]), tmp_path)
    assert ("Loop" in operators(bundle), conversion.pooled) == (is_max, not is_max)
    request = model.inputs([0, 3, 40, 0, 1, 2, 0])
    assert_scores(bundle, request, torch.from_numpy(model.score(request)))


@pytest.mark.slow
def test_a_request_without_bags_is_not_taken_for_a_sample(tmp_path):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = nn.EmbeddingBag(50, 4, mode="sum", include_last_offset=True)

        def forward(self, keys, offsets, dense):
            return torch.cat([self.bags(keys, offsets), dense], 1)

    model = Joined()
    request = {"keys": ids(7), "offsets": torch.tensor([0, 2, 3, 7]), "dense": torch.rand(3, 2)}
    hotrow.convert(model, request, out=tmp_path / "b", min_rows=1)
    assert_scores(tmp_path / "b", request, model(**request))


@pytest.mark.slow
def test_bags_of_one_length_are_batched(tmp_path):
    def arguments(rows):
        return {
            "fields": ids(rows, 3) % 30,
            "history": ids(rows, 5),
            "weights": torch.rand(rows, 5),
        }

    model, request = WideAndDeep().eval(), arguments(9)
    bundle, conversion = bundle_of(model, arguments(4), tmp_path)
    assert conversion.pooled == 2 and conversion.is_batched
    assert_scores(bundle, request, model(**request))


@pytest.mark.slow
def test_a_dot_interaction_over_one_table_gets_the_fused_kernel(tmp_path):
    class Dlrm(Model):
        def forward(self, ids, dense):
            stack = torch.cat([dense.unsqueeze(1), self.items(ids)], 1)
            row, column = torch.tril_indices(4, 4, -1)
            return torch.cat([dense, stack.bmm(stack.transpose(1, 2))[:, row, column]], 1)

    model, request = Dlrm(None), {"ids": ids(9, 3), "dense": torch.randn(9, 4)}
    bundle, conversion = bundle_of(model, (ids(2, 3), torch.randn(2, 4)), tmp_path)
    assert conversion.fused_interactions == 1
    assert_scores(bundle, request, model(**request))


@pytest.mark.slow
def test_shared_inputs_attached_tables_and_a_dry_run(tmp_path):
    model, example = TwoTower().eval(), (ids(3), ids(3, 5))
    assert hotrow.convert(model, example, dry_run=True, min_rows=1).agreement is None
    hotrow.export_table(model, tmp_path / "items", name="items")
    request = {"item": ids(8), "history": ids(1, 5)}
    expected = model(request["item"], request["history"].expand(8, 5))
    model.items.to("meta")
    options = {"shared": ["history"], "table": {"items": tmp_path / "items"}}
    hotrow.convert(model, example, out=tmp_path / "b", **options)
    assert_scores(tmp_path / "b", request, expected)


@pytest.mark.slow
def test_a_size_that_the_code_fixes_is_reported(tmp_path):
    model = Model(lambda m, x: plain(m, x) + torch.ones(len(x), 1))
    with pytest.warns(HotrowWarning, match="its code fixes axis 0 of ids at 3"):
        assert inputs_of(bundle_of(model, ids(3), tmp_path)[0]) == {"ids": [3]}
    with pytest.warns(HotrowWarning, match="another path above 100 rows"):
        export(Model(lambda m, x: plain(m, x) * (2 if x.shape[0] > 100 else 1)), ids(3), tmp_path)


@pytest.mark.slow
def test_a_trace_that_differs_from_its_module_writes_nothing(tmp_path):
    model = Model(lambda m, x: plain(m, x) + (1 if x.shape[0] == 1 else 0))
    with pytest.raises(
        hotrow.HotrowError, match="Model: its trace differs from it for a batch of 1"
    ):
        hotrow.convert(model, ids(3), out=tmp_path / "b", min_rows=1)
    assert not list(tmp_path.iterdir())


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + 0 * self.calls.add_(1)


class Unconvertible(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Branching, r"cannot trace layer 1 at test_modules.py:\d+: Python code branches"),
        pytest.param(Counting, "each call changes 1.calls", marks=pytest.mark.slow),
        pytest.param(
            Unconvertible, "layer 1: No ONNX function found for .*bessel_j0", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda: Model(lambda _, x: x + torch.rand_like(x)), "random", marks=pytest.mark.slow
        ),
        (lambda: nn.Linear(4, 1, device="meta"), "1.weight is on the meta device, so it has no"),
        (lambda: nn.Linear(5, 1), "cannot run on example_inputs: mat1 and mat2"),
    ],
)
def test_a_layer_that_cannot_convert_is_named(tmp_path, capsys, layer, cause):
    with pytest.raises(hotrow.HotrowError, match=f"Sequential: .*{cause}"):
        export(nn.Sequential(nn.Embedding(50, 4), layer()), ids(3), tmp_path)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"a": 1}}, "model: found dict, expected a PyTorch or Keras model"),
        ({"example_inputs": None}, "needs example_inputs"),
        ({"example_inputs": (1, 2)}, "example_inputs hold no tensor"),
        ({"example_inputs": ids(0)}, "have no rows"),
        ({"model": TwoTower()}, r"do not fit TwoTower.forward\(item, history\)"),
        ({"free_axes": {"x": [1]}}, "free_axes: found 'x', expected one of ids"),
        ({"free_axes": {"ids": 1}}, r"expected a list from \[0\]"),
        ({"out": None}, "give out=BUNDLE"),
        ({"max_batch": 0}, "max_batch: found 0"),
        ({"cache_fraction": np.nan}, "cache_fraction: found nan"),
        ({"checkpoint": "gone.pt"}, "gone.pt: cannot open"),
    ],
)
def test_bad_arguments(tmp_path, changes, cause):
    arguments = {"model": Model(plain), "example_inputs": ids(3), "out": tmp_path / "b"}
    with pytest.raises(hotrow.HotrowError, match=cause):
        hotrow.convert(**arguments | changes)
    assert not list(tmp_path.iterdir())


MEASURED = """
import resource, sys, torch, hotrow
rows, kind, folder = int(sys.argv[1]), *sys.argv[2:]
with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(rows, 64), torch.nn.Linear(64, 1))
example = torch.tensor([[0, rows - 1], [5, 6]])
if kind == "program":
    free = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(model, (example.to("meta"),), dynamic_shapes=free)
    torch.export.save(program, f"{folder}/m.pt2")
    model = f"{folder}/m.pt2"
hotrow.convert(model, example, out=f"{folder}/b", checkpoint=f"{folder}/weights")
child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
own = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(own), child)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["file", "distributed", "program"])
def test_a_table_of_three_gigabytes_converts_in_under_two(tmp_path, kind):
    import torch.distributed.checkpoint as dcp

    rows = 12_000_000
    table = torch.from_numpy(np.memmap(tmp_path / "zeros", np.float32, "w+", shape=(rows, 64)))
    table[-1] = 3
    state = {"0.weight": table, "1.weight": torch.ones(1, 64), "1.bias": torch.zeros(1)}
    if kind == "distributed":
        dcp.save(state, checkpoint_id=tmp_path / "weights", no_dist=True)
    else:
        torch.save(state, tmp_path / "weights")
    del state, table
    # A child's peak starts at its parent's, so a small process stands between.
    launch = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    command = [sys.executable, "-c", launch, "-c", MEASURED, str(rows), kind, tmp_path]
    peaks = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert sum(map(int, peaks)) * 1024 < 2e9, peaks
    stored = np.memmap(next(tmp_path.glob("b/tables/*/emb_vector")), np.float32, "r")
    assert stored.size == rows * 64 and stored[-65:].tolist() == [0] + [3] * 64
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        path.unlink()  # pytest would keep these gigabytes.
