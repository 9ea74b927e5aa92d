"""Requests whose bags are given as values with lengths or offsets are joined and split."""

import numpy as np
import pytest
import torch
from torch import nn

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.graphs import to_bundle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

KINDS = ["lengths", "starts", "offsets"]


class Bags(nn.Module):
    def __init__(self, kind, counts_values=False):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.counts_values = kind, counts_values
        self.bags = nn.EmbeddingBag(200, 4, mode="sum", include_last_offset=kind != "starts")

    def forward(self, values, weights, bounds, dense):
        if self.kind == "lengths":
            bounds = torch.cat([bounds.new_zeros(1), bounds.cumsum(0)])
        pooled = torch.cat([self.bags(values, bounds, weights), dense], 1).tanh()
        return pooled + weights.sum() if self.counts_values else pooled

    def request(self, rows, seed=0):
        random = np.random.default_rng([rows, seed])
        lengths = random.choice([0, 0, 1, 2, 9], rows)
        offsets = np.concatenate([[0], lengths.cumsum()])
        return {
            "values": random.integers(200, size=offsets[-1]),
            "weights": random.random(offsets[-1], np.float32),
            "bounds": {"lengths": lengths, "starts": offsets[:-1], "offsets": offsets}[self.kind],
            "dense": random.random((rows, 2), np.float32),
        }

    def convert(self, folder):
        axes = {"values": "V", "weights": "V", "bounds": "B", "dense": "N", "y": "N"}
        example = self.request(6)
        torch.onnx.export(
            self,
            tuple(map(torch.from_numpy, example.values())),
            folder / "bags.onnx",
            input_names=list(example),
            output_names=["y"],
            dynamic_axes={name: {0: axis} for name, axis in axes.items()},
            dynamo=False,
        )
        return to_bundle(folder / "bags.onnx", max_batch=32)

    def check(self, runtime):
        requests = [self.request(rows) for rows in (3, 1, 20, 100, 2, 2, 9)]
        for _ in range(3):
            for request, found in zip(requests, runtime.predict_many(requests), strict=True):
                expected = self(*map(torch.from_numpy, request.values())).detach().numpy()
                np.testing.assert_allclose(found["y"], expected, 1e-5, 1e-5)
                np.testing.assert_allclose(runtime.predict(request)["y"], expected, 1e-5, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_bags_are_joined_and_split(tmp_path, kind):
    model = Bags(kind)
    bundle, conversion = model.convert(tmp_path)
    assert conversion.why_unbatched == ""
    model.check(hotrow.load(bundle, "onnxruntime"))


@pytest.mark.slow
def test_joined_bags_run_as_compiled_code(tmp_path, device, compiling, caplog):
    model = Bags("lengths")
    runtime = open_torch_runtime(Bundle.open(model.convert(tmp_path)[0]), device, "fp32")
    assert isinstance(runtime, CompiledRuntime)
    model.check(runtime)
    assert "ONNX Runtime" not in caplog.text


def test_a_model_that_reads_all_of_a_requests_values_is_not_joined(tmp_path):
    model = Bags("lengths", counts_values=True)
    bundle, conversion = model.convert(tmp_path)
    assert not conversion.is_batched
    model.check(hotrow.load(bundle, "onnxruntime"))


@pytest.mark.parametrize(
    ("kind", "bounds", "cause"),
    [
        ("lengths", [2, 2], "lengths from 0 up that add up to the 3 values"),
        ("lengths", [4, -1], "lengths from 0 up"),
        ("lengths", [2**63 - 1, 2**63 - 1], "lengths from 0 up"),
        ("starts", [2, 1], "offsets that never fall"),
        ("offsets", [0, 1, 4], "lie within the 3 values"),
        ("offsets", [-1, 1, 3], "lie within the 3 values"),
        ("offsets", [0, 3], "found 2 offsets, expected one more than the 2 rows"),
    ],
)
def test_bounds_that_do_not_fit_the_values_are_refused(tmp_path, kind, bounds, cause):
    runtime = hotrow.load(Bags(kind).convert(tmp_path)[0], "onnxruntime")
    request = {
        "values": [1, 2, 3],
        "weights": [1.0] * 3,
        "bounds": bounds,
        "dense": np.ones((2, 2)),
    }
    with pytest.raises(hotrow.HotrowError, match=f"input bounds: .*{cause}"):
        runtime.predict(request)
