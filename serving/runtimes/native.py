"""A runtime whose requests go through the native executor, as those of the Triton backend do."""

import contextlib
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.plugin.lookup import reloading
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.backend._executor import Executor
from hotrow.serving.runtimes.base import Runtime
from hotrow.serving.runtimes.preparing import ProgramPreparer
from hotrow.serving.runtimes.program import Program

_CPU = -1
# Each calling thread copies its own inputs, which for a large batch takes longer than the GPU's
# work. A worker is made only when all the others are busy.
_MOST_GPU_WORKERS = 8


class NativeRuntime(Runtime):
    """`make_program` makes the same `program` again, with the weights of a later release."""

    def __init__(
        self,
        bundle: Bundle,
        program: Program,
        make_program: Callable[[Bundle], Program],
        device: int | None,
    ) -> None:
        super().__init__(bundle)
        self.device, self._program, self._make_program = device, program, make_program
        self._tables = open_tables(bundle)
        if device is not None:
            for table in self._tables:
                table.cache(device)
        self._reopening, self._inherited = threading.Lock(), list[Executor]()
        self._open_executor()
        reloading.watch(self)

    def _open_executor(self) -> None:
        hosts, program = [table.host for table in self._tables], self._program
        folder = Path(tempfile.gettempdir(), f"hotrow-weights-{uuid.uuid4().hex}")
        self._executor = Executor(
            program.text,
            program.graph,
            program.weights,
            str(folder),
            [(table.config, host) for table, host in zip(self._tables, hosts, strict=True)],
            _CPU if self.device is None else self.device,
            len(os.sched_getaffinity(0)) if self.device is None else _MOST_GPU_WORKERS,
            Outputs,
        )
        self._preparer = ProgramPreparer(
            self._bundle, program.description, self._make_program, folder
        )
        self._hosts, self._process = hosts, os.getpid()

    def _is_outdated(self) -> bool:
        """A fork leaves threads behind, and stalled tables give way to fresh copies together."""
        if self._process != os.getpid():
            return True
        has_fresh_copies = self._hosts != [table.host for table in self._tables]
        return has_fresh_copies and not any(table.is_due_for_reload for table in self._tables)

    def reload_if_stalled(self) -> None:
        """An idle model must not keep the old copy of a table, for which updates would wait."""
        with contextlib.suppress(HotrowError):  # A request meets the same error, and reports it.
            is_due = self._is_outdated() or self._preparer.changed_program is not None
            if is_due and self._process == os.getpid():
                self._reopen_executor()

    def _reopen_executor(self) -> None:
        with self._reopening:
            if self._process != os.getpid():
                self._inherited.append(self._executor)  # Closing it would wait for those threads.
            changed, self._preparer.changed_program = self._preparer.changed_program, None
            self._program = changed or self._program
            if changed or self._is_outdated():
                self._open_executor()

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        return self.predict_many((inputs,))[0]

    def predict_many(self, requests: Iterable[Mapping[str, ArrayLike]]) -> list[Outputs]:
        if self.device is None and self._is_outdated():
            self._reopen_executor()
        replies = self._executor.run(listed := list(requests))
        if replies is None:  # The inputs need converting, or are malformed.
            replies = self._executor.run([self._bundle.manifest.conform(each) for each in listed])
        assert replies is not None, "the inputs have been converted"
        return replies

    def _run(self, inputs: Arrays) -> Arrays:
        return self.predict(inputs)
