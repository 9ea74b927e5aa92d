"""Fused cross layers, and lookups that write into the concatenation of their rows."""

import numpy as np
import pytest
import torch

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.lowering.evaluator import Evaluator
from hotrow.serving.runtimes.lowering.lookups import EagerKernels
from hotrow.serving.runtimes.lowering.products import PRODUCT
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.cross_networks import CROSS_LAYERS, JOINS, WIDTH, cross_inputs, cross_network
from support.graphs import assert_close, run_original, save_model, to_bundle, weights


class PlacingKernels(EagerKernels):
    """Writes rows where a placement says, as compiled code does, and leaves NaN between them."""

    fuses, starts = True, None

    def look_up_side_by_side(self, node, calls, placement):
        self.starts = placement.starts
        joined = torch.full((calls[0].rows, placement.width), torch.nan)
        for start, rows in zip(placement.starts, self.look_up(node, calls), strict=True):
            joined[:, start : start + rows.shape[1]] = rows
        return joined


def placed_columns(source, bundle, inputs):
    """Check the scores, and return the columns at which the lookups wrote, if they did."""
    opened = Bundle.open(bundle)
    lowered = lower_bundle(opened, "fp32", None, for_executor=False)
    kernels = PlacingKernels(open_tables(opened), None)
    arguments = [torch.tensor(inputs[tensor.name]) for tensor in lowered.graph.inputs]
    evaluator = Evaluator(lowered, kernels, torch.device("cpu"))
    (scores,) = evaluator.outputs(arguments, list(lowered.weights.values()))
    assert_close({"y": scores.numpy()}, run_original(source, inputs), 1e-4)
    return kernels.starts and sorted(kernels.starts)


@pytest.mark.parametrize(
    ("join", "columns"),
    [("concat", [0, 32, 48]), ("stack", [0, 16, 32]), ("torchrec", [16, 32, 48])],
)
def test_lookups_write_into_their_concatenation(tmp_path, join, columns):
    assert placed_columns(*cross_network(tmp_path, join), cross_inputs(9)) == columns


@pytest.mark.parametrize(
    "join",
    [
        pytest.param(JOINS["stack"].replace("one", "two").replace("= 1", "= 2"), id="interleaved"),
        pytest.param("twice = Neg(ea) x0 = Concat<axis = 1>(ea, eb, ec, twice)", id="read again"),
        pytest.param("x0 = Concat<axis = 1>(ea, eb, ec, ea)", id="repeated"),
        pytest.param("all = Concat<axis = 0>(ea, eb, ec, ed) x0 = Reshape(all, any)", id="by rows"),
        pytest.param(
            "p, q = Split<axis = 1>(ea) x0 = Concat<axis = 1>(q, eb, ec, p, ed)", id="cut in two"
        ),
        pytest.param(
            "p, q = Split<axis = 1>(ed, odd) x0 = Concat<axis = 1>(p, ea, eb, ec, q)",
            id="unaligned",
        ),
    ],
)
def test_other_layouts_are_copied(tmp_path, join):
    model = cross_network(tmp_path, join, any=[-1, 4 * WIDTH], odd=[3, WIDTH - 3])
    assert placed_columns(*model, cross_inputs(9)) is None


@pytest.mark.parametrize("seed", range(8))
def test_any_nesting_of_concatenations_is_followed(tmp_path, seed):
    random = np.random.default_rng(seed)
    widths = {f"e{i}": 8 * int(random.integers(1, 4)) for i in range(4)}
    tables = {f"t{name}": weights(200, width, seed=int(name[1])) for name, width in widths.items()}
    nodes = [f"{name} = Gather(t{name}, k{name})" for name in widths] + ["other = Tanh(d)"]
    groups = {name: [name] for name in (*widths, "other")}
    while len(groups) > 1:
        chosen = random.permutation(list(groups))[: random.integers(2, 4)]
        nodes.append(f"j{len(nodes)} = Concat<axis = 1>({', '.join(chosen)})")
        groups[f"j{len(nodes) - 1}"] = [part for name in chosen for part in groups.pop(name)]
    ((last, order),) = groups.items()
    keys = ", ".join(f"int64[N] k{name}" for name in widths)
    text = f"({keys}, float[N, 8] d) => (float[N, W] y) {{ {' '.join(nodes)} y = Neg({last}) }}"
    source = save_model(tmp_path, text, **tables)
    inputs = {f"k{name}": random.integers(200, size=5) for name in widths}
    inputs["d"] = weights(5, 8)
    starts = np.cumsum([0, *(widths.get(name, 8) for name in order)])
    expected = [start for start, name in zip(starts, order, strict=False) if name != "other"]
    assert placed_columns(source, to_bundle(source, min_rows=100)[0], inputs) == expected


@pytest.mark.usefixtures("compiling")
@pytest.mark.slow
def test_compiled_lookups_write_into_their_concatenation(tmp_path, device, caplog):
    source, folder = cross_network(tmp_path, "torchrec")
    model = open_torch_runtime(Bundle.open(folder), device, "fp32")
    assert isinstance(model, CompiledRuntime)
    for rows in (1, 77, 77):
        inputs = cross_inputs(rows, seed=rows)
        expected = run_original(source, inputs)["y"]
        np.testing.assert_allclose(model.predict(inputs)["y"], expected, atol=1e-4)
    assert "ONNX Runtime" not in caplog.text


@pytest.mark.parametrize("cross", CROSS_LAYERS)
def test_cross_layers_become_one_operator_each(tmp_path, cross, device):
    source, bundle = cross_network(tmp_path, cross=cross)
    nodes = lower_bundle(Bundle.open(bundle), "fp16", device).graph.nodes
    assert [len(node.inputs) for node in nodes if node.op == PRODUCT] == [4, 5]
    assert not {"Mul", "Add"} & {node.op for node in nodes}
    inputs = cross_inputs(50)
    for precision, tolerance in (("fp32", 1e-4), ("fp16", 2e-2)):
        model = hotrow.load(bundle, "torch", device=device, precision=precision)
        assert_close(model.predict(inputs), run_original(source, inputs), tolerance)


def test_a_gate_that_is_broadcast_keeps_its_meaning(tmp_path, device):
    text = """(int64[N, 3] k) => (float[N, 3, 12] y) { x = Gather(t, k)
        gate = MatMul(x, narrow) s = MatMul(x, w) m = Mul(s, gate) y = Add(m, x) }"""
    constants = {"t": weights(200, 12), "w": weights(12, 12) / 4, "narrow": weights(12, 1) / 4}
    source = save_model(tmp_path, text, **constants)
    model = hotrow.load(
        to_bundle(source, min_rows=100)[0], "torch", device=device, precision="fp16"
    )
    inputs = {"k": np.arange(21).reshape(7, 3)}
    assert_close(model.predict(inputs), run_original(source, inputs), 2e-2)


@pytest.mark.gpu
@pytest.mark.usefixtures("compiling")
@pytest.mark.parametrize(("cross", "precision"), [("low rank", "fp16"), ("columns", "bf16")])
def test_compiled_cross_layers_score_batches_of_every_size(tmp_path, cross, precision, caplog):
    source, bundle = cross_network(tmp_path, "torchrec", cross)
    model = open_torch_runtime(Bundle.open(bundle), 0, precision)
    assert isinstance(model, CompiledRuntime)
    for rows in (1, 77, 77, 3000, 32768):
        inputs = cross_inputs(rows, seed=rows)
        errors = model.predict(inputs)["y"] - run_original(source, inputs)["y"]
        assert np.abs(errors).max() < {"fp16": 0.05, "bf16": 0.4}[precision]
    assert "ONNX Runtime" not in caplog.text
