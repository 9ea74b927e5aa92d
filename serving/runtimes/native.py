"""A runtime whose requests go through the native executor, as those of the Triton backend do."""

import os
from collections.abc import Iterable, Mapping

from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.backend._executor import Executor
from hotrow.serving.runtimes.base import Runtime
from hotrow.serving.runtimes.program import Program

_CPU = -1
# With this many streams, one batch's copies and small kernels fill the gaps in another's.
WORKERS_PER_GPU = 4


class NativeRuntime(Runtime):
    def __init__(self, bundle: Bundle, program: Program, device: int | None) -> None:
        super().__init__(bundle)
        self.device, self._program = device, program
        self._tables = open_tables(bundle)
        if device is not None:
            for table in self._tables:
                table.cache(device)
        self._open_executor()

    def _open_executor(self) -> None:
        hosts = [table.host for table in self._tables]
        self._executor = Executor(
            self._program.text,
            self._program.graph,
            self._program.weights,
            [(table.config, host) for table, host in zip(self._tables, hosts, strict=True)],
            _CPU if self.device is None else self.device,
            len(os.sched_getaffinity(0)) if self.device is None else WORKERS_PER_GPU,
        )
        self._hosts = hosts

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        return self.predict_many((inputs,))[0]

    def predict_many(self, requests: Iterable[Mapping[str, ArrayLike]]) -> list[Arrays]:
        # On the CPU, a table that can no longer follow its updates is replaced by a fresh copy.
        if self.device is None and self._hosts != [table.host for table in self._tables]:
            self._open_executor()
        replies = self._executor.run(listed := list(requests))
        if replies is None:  # The inputs need converting, or are malformed.
            replies = self._executor.run([self._bundle.manifest.conform(each) for each in listed])
        assert replies is not None, "the inputs have been converted"
        return replies

    def _run(self, inputs: Arrays) -> Arrays:
        return self.predict(inputs)
