"""Running a training job in a child process.

TensorFlow releases GPU memory only when its process ends. It therefore gets a process of its own,
which has ended before a runtime is verified or an engine is built.
"""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow
from hotrow.training.job import Job

_PR_SET_PDEATHSIG = 1
_LONGEST_CAUSE = 400


def run_in_subprocess(job: Job) -> None:
    sys.stdout.flush()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # The child's error message goes to a file in memory, because the error may be a full disk.
    with os.fdopen(os.memfd_create("failure"), "rb") as failure:
        program = f"from {__name__} import main; main({os.getpid()}, {failure.fileno()})"
        status = subprocess.run(
            [sys.executable, "-P", "-c", program],
            input=pickle.dumps((job, logging.getLogger("hotrow").level)),
            env=environment,
            pass_fds=[failure.fileno()],
        ).returncode
        if message := failure.read():
            raise HotrowError(os.fsdecode(message))
    if status:
        was_killed = status == -signal.SIGKILL
        cause = "was killed, perhaps for lack of memory" if was_killed else f"failed ({status})"
        raise HotrowError(f"the training process {cause}; the same command resumes it")


def _train(job: Job) -> None:
    # This configures TensorFlow, so it must come before the modules that import it.
    errors = import_tensorflow().errors
    from hotrow.training.session import train

    try:
        train(job)
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError):
        raise HotrowError("lost another worker; start them all again to resume") from None
    except errors.OpError as error:
        # The message starts with a stack trace and ends with the cause.
        cause = " ".join(error.message.split())[-_LONGEST_CAUSE:]
        raise HotrowError(f"TensorFlow stopped with {type(error).__name__}: {cause}") from None


def main(parent: int, failure_descriptor: int) -> None:
    """The child's entry point. It reads its job from standard input."""
    # Die with the parent, so that a resumed run never shares the checkpoints with this one.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getppid() != parent:
        return
    job, log_level = pickle.load(sys.stdin.buffer)
    logging.getLogger("hotrow").setLevel(log_level)
    try:
        _train(job)
    except (HotrowError, OSError, MemoryError) as error:
        os.pwrite(failure_descriptor, os.fsencode(str(error) or "out of host memory"), 0)
        sys.exit(1)
