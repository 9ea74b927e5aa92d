"""The reference ranker in FP16, exported row by row, against Inductor on a rewrite by hand."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.models.inductor import Inductor, gpu_microseconds, time_checked
from hotrow.benchmarks.models.reference_ranker import SHARED, ReferenceRanker, repeated
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.convert import convert
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime

CANDIDATES, TOLERANCE = 500, 5e-3
_DISTINCT_CALLS, _RANDOM_CALLS, _MAX_BATCH = 40, 200, 8192


class Ranker:
    """The model on the GPU, and a way to make bundles of it with all their rows cached."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self.random = scratch, np.random.default_rng(0)
        # PyTorch's own fused encoder layer can be neither exported nor compiled.
        torch.backends.mha.set_fastpath_enabled(False)
        self.model = ReferenceRanker().requires_grad_(False)
        self.model.export(scratch / "ranker.onnx")
        self.model.cuda()

    def bundle(self, name: str, shared: tuple[str, ...]) -> Bundle:
        with writing_bundle(self._scratch / name) as draft:
            convert(
                self._scratch / "ranker.onnx",
                draft,
                name=name,
                cache_fraction=1.0,
                max_batch=_MAX_BATCH,
                shared=shared,
            )
        return Bundle.open(self._scratch / name)

    def request(self, candidates: int = CANDIDATES) -> Arrays:
        return self.model.request(self.random, candidates)

    def scores(self, request: Arrays) -> NDArray[np.float32]:
        """These come from the model as it was trained: row by row, and in FP32."""
        inputs = {name: torch.from_numpy(a).cuda() for name, a in repeated(request).items()}
        return np.asarray(self.model(**inputs).cpu())


def _against_inductor(ranker: Ranker, runtime: CompiledRuntime, users: int) -> Iterator[Result]:
    """Inductor is given its requests already stacked into [users, candidates]."""
    calls = [[ranker.request() for _ in range(users)] for _ in range(_DISTINCT_CALLS)]
    expected = [np.stack([ranker.scores(request) for request in call]) for call in calls]
    stacked = [
        {name: np.concatenate([each[name] for each in call]) for name in SHARED}
        | {"item": np.stack([each["item"] for each in call])}
        for call in calls
    ]

    def hotrow(call: list[Arrays]) -> list[NDArray[np.float32]]:
        return [reply["score"] for reply in runtime.predict_many(call)]

    inductor = Inductor(copy.deepcopy(ranker.model).half().by_hand, stacked[0])
    theirs = time_checked(inductor, stacked, expected, TOLERANCE)
    ours = time_checked(hotrow, calls, expected, TOLERANCE)
    work, baseline = f"ranker, FP16, {users} x {CANDIDATES}", "Inductor by hand"
    yield Result(work, ours.p50, "us", theirs.p50, baseline, details={"p99": ours.p99})
    on_gpu = gpu_microseconds(hotrow, calls), gpu_microseconds(inductor, stacked)
    yield Result(f"{work}, GPU only", on_gpu[0], "us", on_gpu[1], baseline)


def _with_random_sizes(ranker: Ranker, runtime: CompiledRuntime) -> Result:
    def score(request: Arrays) -> NDArray[np.float32]:
        return runtime.predict(request)["score"]

    timings = []
    for sizes in ([1000] * _DISTINCT_CALLS, ranker.random.integers(100, 1001, _RANDOM_CALLS)):
        calls = [ranker.request(size) for size in sizes]
        for call in calls:  # A server captures its graphs before it takes requests.
            score(call)
        timings.append(time_checked(score, calls, [ranker.scores(c) for c in calls], TOLERANCE))
    fixed, varying = timings
    work = "ranker, p99 for 100 to 1,000 candidates at random"
    return Result(work, varying.p99, "us", fixed.p50, "p50 for 1,000", details={"p50": varying.p50})


def ranker_in_process(ranker: Ranker, bundle: Bundle) -> Iterator[Result]:
    runtime = CompiledRuntime(bundle, lower_bundle(bundle, "fp16", 0), 0)
    for users in (1, 16):
        yield from _against_inductor(ranker, runtime, users)
    yield _with_random_sizes(ranker, runtime)
