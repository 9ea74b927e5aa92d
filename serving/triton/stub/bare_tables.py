"""The protocol of HPS's Triton backend: every table's keys in, and their rows out, flat."""

from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, OverloadError
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.lookup.hps import HPS
from hotrow.plugin.lookup.table import open_model_tables
from hotrow.serving.triton.repository.planning import KEYS, NUMKEYS, ROWS

# A reply is far larger than its request, so without limits a small request could take gigabytes.
_LEAST_REPLY_LIMIT = 64 << 20
_FULL_REPLIES_IN_A_BATCH = 4


class BareTables:
    def __init__(self, view: Path, device: int | None) -> None:
        (model,) = HpsConfig.read(view / CONFIG).models
        self._hps, self._name, self._device = HPS(view / CONFIG), model.model, device
        self.tables = open_model_tables(view / CONFIG, model.model)
        self._row_bytes = 4 * np.array(model.embedding_vecsize_per_table)
        keys_per_sample = model.maxnum_catfeature_query_per_table_per_sample or 0
        as_configured = model.max_batch_size * int((self._row_bytes * keys_per_sample).sum())
        self._reply_limit = max(_LEAST_REPLY_LIMIT, as_configured)
        count = len(self.tables)
        self.answer([{KEYS: np.zeros(count, np.int64), NUMKEYS: np.ones(count, np.int32)}])

    def answer(self, requests: list[Arrays]) -> list[Arrays | HotrowError]:
        """One lookup in each table serves all the requests that are within the limits."""
        answers: dict[int, Arrays | HotrowError] = {}
        accepted, room = {}, _FULL_REPLIES_IN_A_BATCH * self._reply_limit
        for position, request in enumerate(requests):
            try:
                counts = self._checked_counts(request)
                if (size := int(self._row_bytes @ counts)) > room:
                    raise OverloadError("too many large requests have arrived at once; try again")
            except HotrowError as error:
                answers[position] = error
                continue
            room -= size
            accepted[position] = np.split(request[KEYS].ravel(), np.cumsum(counts)[:-1])
        answers.update(zip(accepted, self._look_up(list(accepted.values())), strict=True))
        return [answers[position] for position in range(len(requests))]

    def _checked_counts(self, request: Arrays) -> list[int]:
        keys, counts = request[KEYS].size, request[NUMKEYS].ravel().tolist()
        if len(counts) != len(self.tables) or min(counts) < 0 or sum(counts) != keys:
            raise HotrowError(
                f"input {NUMKEYS}: found {counts[:16]}, expected {len(self.tables)} counts, one "
                f"for each table, that add up to the {keys} of {KEYS}"
            )
        if (size := self._row_bytes @ counts) > self._reply_limit:
            raise HotrowError(
                f"input {KEYS}: the rows of these {keys:,} keys take {size:,} bytes, and a reply "
                f"may have at most {self._reply_limit:,}; split the request, or raise "
                "max_batch_size in the configuration"
            )
        return list(counts)

    def _look_up(self, keys_by_request: list[list[Any]]) -> list[Arrays]:
        pieces: list[list[Any]] = [[] for _ in keys_by_request]
        for table_id, keys in enumerate(zip(*keys_by_request, strict=True)):
            rows = self._hps.lookup(np.concatenate(keys), self._name, table_id, self._device)
            ends = np.cumsum([len(part) for part in keys])
            for own, part in zip(pieces, np.split(rows, ends[:-1]), strict=True):
                own.append(part.ravel())
        return [{ROWS: np.concatenate(own)} for own in pieces]
