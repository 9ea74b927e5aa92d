"""A bundle, as Triton's Python backend serves it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec, join_batches
from hotrow.bundle.trust import EVERYTHING
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.base import Runtime
from hotrow.serving.runtimes.choice import choose_runtime
from hotrow.serving.runtimes.trial import try_model


def warm_up_sizes(runtime: Runtime, limit: int) -> list[int]:
    """The batch sizes for which a GPU captures a graph, so that no request has to wait for one."""
    if runtime.device is None:
        return [1]
    powers_of_two = [1 << power for power in range(limit.bit_length() + 1)]
    between = [size * 3 // 2 for size in powers_of_two if size >= 256]
    return sorted({min(size, limit) for size in powers_of_two + between}, reverse=True)


def _zeros(spec: TensorSpec, rows: int) -> np.ndarray:
    shape = [1 if size == DYNAMIC else size for size in spec.shape]
    if spec.shape[:1] == [DYNAMIC]:
        shape[0] = rows
    return np.zeros(shape, spec.dtype)


class BundleModel:
    def __init__(self, view: Path, device: int | None, parameters: dict[str, Any]) -> None:
        # Trust was checked when the view was made.
        self.bundle = with_batching_verdict(Bundle.open(view, EVERYTHING))
        self.runtime = choose_runtime(
            self.bundle, parameters["runtime"], device, parameters.get("precision")
        )
        self.tables = open_tables(self.bundle)
        self._scalars = [spec.name for spec in self.bundle.manifest.inputs if not spec.shape]

    def predict(self, inputs: Arrays) -> Outputs:
        return self.runtime.predict(inputs | {n: inputs[n].reshape(()) for n in self._scalars})

    def answer(self, requests: list[Arrays]) -> list[Outputs]:
        """Triton gives us several requests at once only if the model's rows are independent."""
        outputs = self.predict(join_batches(requests))
        if len(requests) == 1:
            arrays = {name: np.atleast_1d(array) for name, array in outputs.items()}
            return [Outputs.of(arrays, outputs.version)]
        rows = (len(next(iter(request.values()))) for request in requests)
        return [
            Outputs.of({name: out[first:last] for name, out in outputs.items()}, outputs.version)
            for first, last in itertools.pairwise(itertools.accumulate(rows, initial=0))
        ]

    def warm_up(self, limit: int) -> None:
        """`limit` is the most rows that a batch can have."""
        try_model(self.bundle, self.runtime)
        specs, is_batched = self.bundle.manifest.inputs, self.bundle.manifest.is_batched
        for rows in warm_up_sizes(self.runtime, limit if is_batched else 1):
            try:
                self.predict({spec.name: _zeros(spec, rows) for spec in specs})
            except HotrowError:
                # The size of a free axis was a guess, which a sound model may refuse.
                first_guess = 1 if is_batched else 0
                if not any(DYNAMIC in spec.shape[first_guess:] for spec in specs):
                    raise
