"""Each operator of the torch runtime against ONNX Runtime, without compiling."""

import itertools
import re

import numpy as np
import pytest
import torch
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.lowering.operators import OPERATORS
from hotrow.serving.runtimes.lowering.shaping import SELECT, SHAPING
from hotrow.serving.runtimes.torch import open_torch_runtime
from support.graphs import assert_close, run_original, save_model, to_bundle, weights
from support.operator_cases import (
    CASES,
    CONSTANTS,
    ONLY_IN_ONNXS_CASES,
    UNBATCHED_CASES,
    UNPROVED_CASES,
    save_case,
)

ALL_CASES = CASES + UNPROVED_CASES + UNBATCHED_CASES


def build(folder, body, rank):
    source = save_case(folder, body, rank)
    return source, Bundle.open(to_bundle(source)[0])


@pytest.mark.parametrize(("body", "rank"), ALL_CASES)
def test_operator(tmp_path, device, body, rank):
    source, bundle = build(tmp_path, body, rank)
    runtime = open_torch_runtime(bundle, device, "fp32")
    for rows in (4, 40, 1):
        inputs = {"k": np.random.default_rng(rows).integers(20, size=(rows, 3))}
        assert_close(runtime.predict(inputs), run_original(source, inputs))


def test_every_operator_has_a_case():
    tested = {op for body, _ in ALL_CASES for op in re.findall(r"= (\w+)[(<]", body)}
    assert set(OPERATORS) - tested == {SELECT, *ONLY_IN_ONNXS_CASES}


def test_an_operator_that_is_lacking_is_named_at_load(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="has no operator Hardmax"):
        open_torch_runtime(build(tmp_path, "y = Hardmax(x)", 3)[1], None, "fp32")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "c = Constant<value_ints = [1]>() u = Unsqueeze(x, c)"
            " m, at = MaxPool<kernel_shape = [1]>(u)"
            " f = Cast<to = 1>(at) y = Flatten(f)",
            "only the first output of MaxPool",
        ),
        ("words = Cast<to = 8>(x) y = Cast<to = 1>(words)", "no Cast to strings"),
    ],
)
def test_so_is_a_lacking_part_of_one(tmp_path, body, cause):
    text = f"(int64[N] k) => (float[N, 4] y) {{ x = Gather(t, k) {body} }}"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4)))
    with pytest.raises(hotrow.HotrowError, match=cause):
        hotrow.load(bundle, "torch")


@pytest.mark.parametrize(
    "gather",
    [
        "y = Gather(small, k)",
        "e = Unsqueeze(k, last) y = GatherND(small, e)",
        "e = Unsqueeze(k, last) y = GatherElements(small, e)",
    ],
)
@pytest.mark.parametrize("index", [5, -6, -10, 2**40])
def test_an_index_out_of_range_fails_its_own_request_only(tmp_path, device, gather, index):
    text = f"(int64[N] k) => (float[N, 1] y, float[N, 6] z) {{ {gather} z = Gather(t, k) }}"
    small = weights(5, 1)
    source = save_model(tmp_path, text, small=small, t=CONSTANTS["t"], last=[-1])
    model = hotrow.load(to_bundle(source, min_rows=20)[0], "torch", device=device)
    with pytest.raises(hotrow.HotrowError, match=r"out of (range|bounds)"):
        model.predict({"k": [0, 1, index]})
    for keys in ([4, -5], [-1]):
        np.testing.assert_array_equal(model.predict({"k": keys})["y"], small[keys])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_traced_slice_of_a_free_axis_holds_for_every_length(step):
    bounds = list(itertools.product([0, 2, -3, 2**63 - 1, -(2**63)], repeat=2))

    def slices(x):
        return [SHAPING["Slice"]({}, x, [start], [end], [0], [step]) for start, end in bounds]

    with shape_config.patch(backed_size_oblivious=True):
        traced = make_fx(slices, tracing_mode="symbolic")(torch.arange(7))
    for length in (1, 2, 3, 4, 11):
        x = torch.arange(length)
        assert [part.tolist() for part in traced(x)] == [part.tolist() for part in slices(x)]
