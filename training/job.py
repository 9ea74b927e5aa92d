"""A training job, and the process that runs it.

TensorFlow gives GPU memory back only when its process ends. So it gets a process of its own, which
is gone before a runtime is verified or an engine is built.
"""

import ctypes
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.training.checkpoint import LATEST
from hotrow.training.dataset import Dataset
from hotrow.training.plan import Plan
from hotrow.training.worker import Worker

SCRATCH, STUB_GRAPH, DELTAS, SCORES = "scratch", "stub.onnx", "deltas", "scores.npy"
CHECKED_ROWS = 10_000
"""How many of the test rows every stage must score alike."""
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Job:
    """It leaves in `scratch` the bundle's files, the graph, and the checked rows' scores."""

    name: str
    plan: Plan
    dataset: Dataset
    folder: Path
    run: str
    checkpoint_seconds: float
    whole_graph: Path | None = None

    @property
    def scratch(self) -> Path:
        return self.folder / SCRATCH


@contextmanager
def work_folder(out: Path, worker: Worker) -> Iterator[Path]:
    """Beside the bundle. If the block fails or is killed, its checkpoints stay for the next run."""
    out = out.resolve()
    folder = out.with_name(f".{out.name}.training{f'-{worker.number}' if worker.number else ''}")
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise HotrowError(
            f"{out}: found another `hotrow train` writing it, expected none"
        ) from None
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


def run_apart(job: Job) -> None:
    sys.stdout.flush()
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # In memory, since the failure may be a full disk.
    with os.fdopen(os.memfd_create("failure"), "rb") as failure:
        program = f"from {__name__} import main; main({os.getpid()}, {failure.fileno()})"
        status = subprocess.run(
            [sys.executable, "-P", "-c", program],
            input=pickle.dumps(job),
            env=os.environ | path,
            pass_fds=[failure.fileno()],
        ).returncode
        if message := failure.read():
            raise HotrowError(os.fsdecode(message))
    if status:
        cause = "was killed, perhaps for lack of memory" if status == -9 else f"failed ({status})"
        raise HotrowError(f"the training process {cause}; the same command resumes it")


def main(parent: int, failure_descriptor: int) -> None:
    # Dies with its parent, so that a resumed run has the checkpoints to itself.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getppid() != parent:
        return
    job: Job = pickle.load(sys.stdin.buffer)
    try:
        from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow

        errors = import_tensorflow().errors
        from hotrow.training.session import train

        try:
            train(job)
        except (errors.UnavailableError, errors.AbortedError, errors.CancelledError):
            raise HotrowError("lost another worker; start them all again to resume") from None
        except errors.OpError as error:
            # Its message starts with a stack trace, and ends with the cause.
            cause = " ".join(error.message.split())[-400:]
            raise HotrowError(f"TensorFlow stopped with {type(error).__name__}: {cause}") from None
    except (HotrowError, OSError, MemoryError) as error:
        os.pwrite(failure_descriptor, os.fsencode(str(error) or "out of host memory"), 0)
        sys.exit(1)
