"""The two kinds of model that the Python backend serves. Each answers a list of requests."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.bundle import CONFIG, Bundle
from hotrow.bundle.signature import DYNAMIC, Arrays, join_batches
from hotrow.bundle.trust import EVERYTHING
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.lookup.hps import HPS
from hotrow.plugin.lookup.table import open_model_tables, open_tables
from hotrow.serving.runtimes.choice import choose_runtime
from hotrow.serving.triton.repository.deployment import KEYS, NUMKEYS, ROWS
from hotrow.text.description import Description
from hotrow.text.model import TokenModel
from hotrow.text.tokens import SHORT_LENGTHS


class BundleModel:
    def __init__(
        self, view: Path, device: int | None, parameters: dict[str, Any], max_batch: int
    ) -> None:
        bundle = Bundle.open(view, EVERYTHING)  # Its source was checked when the view was made.
        runtime = choose_runtime(bundle, parameters["runtime"], device, parameters.get("precision"))
        text = Description.of(view)
        self._runtime = TokenModel(bundle, text, runtime) if text else runtime
        self.tables = open_tables(bundle)
        self._scalars = [spec.name for spec in bundle.manifest.inputs if not spec.shape]
        limit = max_batch or bundle.config.max_batch_size
        if text:
            self._warm_up_text(text, limit)
        else:
            self._warm_up(bundle, limit)

    def answer(self, batches: list[Arrays]) -> list[Arrays]:
        inputs = join_batches(batches)
        outputs = self._runtime.predict(inputs | {n: inputs[n].reshape(()) for n in self._scalars})
        if len(batches) == 1:
            return [{name: np.atleast_1d(array) for name, array in outputs.items()}]
        rows = (len(next(iter(batch.values()))) for batch in batches)
        return [
            {name: array[first:last] for name, array in outputs.items()}
            for first, last in itertools.pairwise(itertools.accumulate(rows, initial=0))
        ]

    def _sizes(self, limit: int) -> list[int]:
        """Each for which a GPU captures a graph, so that no request need wait for one."""
        powers = range(limit.bit_length() + 1 if self._runtime.device is not None else 1)
        return sorted({min(1 << power, limit) for power in powers}, reverse=True)

    def _warm_up_text(self, text: Description, limit: int) -> None:
        """Only the short lengths. A shape is captured the second time that it comes."""
        specs, generates = text.token_signature.inputs, text.task == "generate"
        lengths = [1] if generates else [min(n, text.max_tokens) for n in SHORT_LENGTHS] * 2
        for rows, length in itertools.product(self._sizes(1 if generates else limit), lengths):
            shape = [rows, *[1] * (len(specs[0].shape) - 2), length]
            self._runtime.predict({spec.name: np.ones(shape, spec.dtype) for spec in specs})

    def _warm_up(self, bundle: Bundle, limit: int) -> None:
        specs, is_batched = bundle.manifest.inputs, bundle.manifest.is_batched
        for rows in self._sizes(limit if is_batched else 1):
            shapes = {
                s.name: [
                    rows if n == DYNAMIC and not axis else abs(n) for axis, n in enumerate(s.shape)
                ]
                for s in specs
            }
            try:
                self._runtime.predict({s.name: np.zeros(shapes[s.name], s.dtype) for s in specs})
            except HotrowError:
                # Any other free axis was a guess, which a sound model may refuse.
                if not any(DYNAMIC in s.shape[1 if is_batched else 0 :] for s in specs):
                    raise


class BareTables:
    """The protocol of HPS's Triton backend: every table's keys in, and their rows out, flat."""

    def __init__(self, view: Path, device: int | None) -> None:
        (model,) = HpsConfig.read(view / CONFIG).models
        self._hps, self._name, self._device = HPS(view / CONFIG), model.model, device
        self.tables = open_model_tables(view / CONFIG, model.model)
        count = len(self.tables)
        self.answer([{KEYS: np.zeros(count, np.int64), NUMKEYS: np.ones(count, np.int32)}])

    def answer(self, batches: list[Arrays]) -> list[Arrays]:
        """One lookup in each table serves all the requests."""
        pieces: list[list[Any]] = [[] for _ in batches]
        for table_id, keys in enumerate(zip(*map(self._keys_by_table, batches), strict=True)):
            rows = self._hps.lookup(np.concatenate(keys), self._name, table_id, self._device)
            ends = np.cumsum([len(part) for part in keys])
            for own, part in zip(pieces, np.split(rows, ends[:-1]), strict=True):
                own.append(part.ravel())
        return [{ROWS: np.concatenate(own)} for own in pieces]

    def _keys_by_table(self, batch: Arrays) -> list[Any]:
        keys, counts = batch[KEYS].ravel(), batch[NUMKEYS].ravel().tolist()
        if len(counts) != len(self.tables) or min(counts) < 0 or sum(counts) != len(keys):
            raise HotrowError(
                f"input {NUMKEYS}: found {counts[:16]}, expected {len(self.tables)} counts, one "
                f"for each table, that add up to the {len(keys)} of {KEYS}"
            )
        return np.split(keys, np.cumsum(counts)[:-1])
