"""Nine of torch-rechub's models in FP32, against Inductor. Their rows are narrow, so the number of
kernels sets the time."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.models.export import export_by_row
from hotrow.benchmarks.models.inductor import Inductor, time_checked
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import require
from hotrow.common.isolation import run_isolated
from hotrow.graph_surgery.convert import convert
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime

_ROWS, _WIDTH, _IDS, _HISTORY, _TOKENS = 512, 8, 10_000, 20, 200
_SPARSE = [f"sparse_{number}" for number in range(8)]
_DENSE = [f"dense_{number}" for number in range(4)]
_DISTINCT_CALLS, _TOLERANCE = 40, 1e-4


def _builders() -> dict[str, tuple[Callable[[], nn.Module], list[str]]]:
    """For each model: what makes it, and the names of its inputs."""
    require("torch_rechub", "bench")
    from torch_rechub.basic import features, initializers
    from torch_rechub.models import generative, multi_task, ranking

    wide, tasks = initializers.RandomNormal(0, 0.5), ["classification"] * 2
    sparse = [features.SparseFeature(name, _IDS, _WIDTH, initializer=wide) for name in _SPARSE]
    dense = [features.DenseFeature(name) for name in _DENSE]
    history = [features.SequenceFeature("history", _IDS, _WIDTH, "concat", _SPARSE[0])]
    sequence, every = (sparse[1:], history, sparse[:1]), dense + sparse
    mlp, towers = {"dims": [64, 32]}, [{"dims": [16]}, {"dims": [16]}]
    flat, with_history = _SPARSE + _DENSE, [*_SPARSE, "history"]
    return {
        "DeepFM": (lambda: ranking.DeepFM(every, sparse, mlp), flat),
        "DCN-v2": (lambda: ranking.DCNv2(every, 2, mlp), flat),
        "FiBiNet": (lambda: ranking.FiBiNet(sparse, mlp), _SPARSE),
        "AutoInt": (lambda: ranking.AutoInt(sparse, dense, 2, mlp_params=mlp), flat),
        "DIN": (lambda: ranking.DIN(*sequence, mlp, {"dims": [16]}), with_history),
        "BST": (lambda: ranking.BST(*sequence, mlp, nhead=2), with_history),
        "MMoE": (lambda: multi_task.MMOE(every, tasks, 4, mlp, towers), flat),
        "PLE": (lambda: multi_task.PLE(every, tasks, 1, 2, 1, mlp, towers), flat),
        "HSTU": (
            lambda: generative.HSTUModel(_TOKENS, _WIDTH, 2, 2, 4, 4, _HISTORY),
            ["tokens"],
        ),
    }


class _Model(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        build, self.names = _builders()[name]
        self.inner = build()
        self.eval().requires_grad_(False)

    def score(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if "tokens" in inputs:
            next_token: Tensor = self.inner(inputs["tokens"])[:, -1].contiguous()
            return next_token
        scores: Tensor = self.inner(inputs)
        return scores

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.score(dict(zip(self.names, inputs, strict=True)))

    def draw(self, seed: int) -> Arrays:
        random = np.random.default_rng(seed)
        arrays: Arrays = {name: random.integers(_IDS, size=_ROWS) for name in _SPARSE}
        arrays |= {name: random.random(_ROWS, np.float32) for name in _DENSE}
        arrays["history"] = random.integers(_IDS, size=(_ROWS, _HISTORY))
        arrays["tokens"] = random.integers(_TOKENS, size=(_ROWS, _HISTORY))
        return {name: arrays[name] for name in self.names}


def write_zoo_bundle(name: str, folder: Path) -> None:
    model, source = _Model(name), folder.with_suffix(".onnx")
    export_by_row(model, model.draw(0), source)
    with writing_bundle(folder) as draft:
        # The tables of ids move. As by default, the tiny ones of positions and times stay.
        convert(source, draft, name="zoo", min_rows=_TOKENS)


def _open(folder: Path) -> CompiledRuntime:
    bundle = Bundle.open(folder)
    return CompiledRuntime(bundle, lower_bundle(bundle, "fp32", 0), 0)


def _fill_caches(name: str, folder: Path) -> None:
    write_zoo_bundle(name, folder)
    _open(folder)
    model = _Model(name).cuda()
    Inductor(model.score, model.draw(0))


def _measure(name: str, folder: Path) -> Result:
    model, runtime = _Model(name), _open(folder)
    calls = [model.draw(seed) for seed in range(_DISTINCT_CALLS)]
    expected = [model(*map(torch.from_numpy, call.values())).numpy() for call in calls]
    theirs = time_checked(Inductor(model.cuda().score, calls[0]), calls, expected, _TOLERANCE)
    ours = time_checked(lambda call: runtime.predict(call)["score"], calls, expected, _TOLERANCE)
    work = f"{name}, FP32, batch {_ROWS}"
    return Result(work, ours.p50, "us", theirs.p50, "Inductor", details={"p99": ours.p99})


def zoo(scratch: Path) -> Iterator[Result]:
    """The bundles have their default settings, under which tables this small are cached whole."""
    folders = {name: scratch / name for name in _builders()}

    def compile_apart(name: str) -> None:
        run_isolated(functools.partial(_fill_caches, name, folders[name]), name)

    # Compiling takes most of the time, so the models compile side by side before any is timed.
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_apart, folders))
    ratios = []
    for name, folder in folders.items():
        yield (result := _measure(name, folder))
        ratios.append(result.ratio or 0.0)
    yield Result(
        "the zoo's geometric mean", statistics.geometric_mean(ratios), "of Inductor's time"
    )
