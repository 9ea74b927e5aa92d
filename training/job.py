"""A training job, and the folder that it works in."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.training.checkpoint import LATEST
from hotrow.training.dataset import Dataset, as_requests
from hotrow.training.plan import Plan
from hotrow.training.records import Records
from hotrow.training.worker import Worker

SCRATCH, STUB_GRAPH, DELTAS, SCORES = "scratch", "stub.onnx", "deltas", "scores.npy"
_CHECKED_ROWS, _CHECKED_CANDIDATES = 10_000, 100


@dataclass(frozen=True)
class Job:
    """Running it leaves the bundle's files, the graph and the checked rows' scores in `scratch`."""

    name: str
    plan: Plan
    dataset: Dataset
    folder: Path
    run: str
    """The plan's digest. Only a checkpoint with the same one is resumed."""
    checkpoint_seconds: float
    whole_graph: Path | None = None
    """Where to save the unconverted ONNX model, if anywhere."""

    @property
    def scratch(self) -> Path:
        return self.folder / SCRATCH

    def checked_records(self) -> Records:
        """Return the test rows on which TensorFlow and the bundle are compared.

        A log seldom has a user's rows together, so for a ranking model they are made into requests.
        """
        records, encoding = self.dataset.test[:_CHECKED_ROWS].read_all(), self.plan.roles.encoding
        return (
            as_requests(encoding, records, _CHECKED_CANDIDATES) if encoding.candidate else records
        )


@contextmanager
def work_folder(out: Path, worker: Worker) -> Iterator[Path]:
    """Yield a locked folder beside the bundle. If the block fails, the checkpoints in it stay."""
    out = out.resolve()
    suffix = "" if worker.is_chief else f"-{worker.number}"
    folder = out.with_name(f".{out.name}.training{suffix}")
    # The folder holds the encoded log, which other users may have no right to read.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise HotrowError(f"{out}: another `hotrow train` is writing it") from None
    finished = False
    try:
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        (folder / SCRATCH).mkdir()
        yield folder
        finished = True
    finally:
        resumable = not finished and (folder / LATEST).exists()
        shutil.rmtree(folder / SCRATCH if resumable else folder, ignore_errors=True)
        os.close(lock)
