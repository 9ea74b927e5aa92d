"""Runs a function in a child process.

A library's crash then becomes an ordinary error, and TensorFlow, which holds GPU memory until its
process ends, releases it. `multiprocessing` would import the caller's main module again, which
fails for a script that has no `__main__` guard.
"""

import ctypes
import logging.handlers
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from hotrow.common.errors import HotrowError, HotrowWarning, warn
from hotrow.common.logs import log_to_console

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = _MFD_CLOEXEC = 1
_QUOTED_CHARACTERS = 400
_Result = TypeVar("_Result")
_stage_descriptor: int | None = None


def report_stage(activity: str) -> None:
    """Say what the child is doing, such as "running the model", for the message if it crashes."""
    if _stage_descriptor is not None:
        os.ftruncate(_stage_descriptor, 0)
        os.pwrite(_stage_descriptor, os.fsencode(activity), 0)


def _describe_crash(status: int, activity: str, stderr: bytes) -> str:
    if status == -signal.SIGKILL:
        return f"the process was killed while {activity}, perhaps for lack of memory"
    ending = signal.Signals(-status).name if status < 0 else f"status {status}"
    lines = stderr.decode(errors="replace").strip().splitlines()
    # TensorFlow's fatal checks are followed by a stack dump, so prefer the check itself.
    lines = [line for line in lines if "Check failed" in line] or lines
    last_message = f": {lines[-1].strip()[-_QUOTED_CHARACTERS:]}" if lines else ""
    return f"a library crashed ({ending}) while {activity}{last_message}"


def _memory_file() -> BinaryIO:
    """The child replies through memory, because its error may be that the disk is full."""
    # Some builds of Python, such as conda's, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"hotrow", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot create a file in memory")
    return os.fdopen(descriptor, "rb")


def run_isolated(
    function: Callable[[], _Result], subject: object, *, show_output: bool = False
) -> _Result:
    """Call a picklable function in a child process, and pass on its result, error and warnings.

    If the child crashes, the error starts with `subject`, and its temporary files are removed.
    With `show_output`, its log and progress bars appear as it runs. Otherwise its log is passed on
    at the end, and whatever its libraries print is hidden.
    """
    with (
        _memory_file() as reply,
        _memory_file() as stage,
        tempfile.TemporaryDirectory(prefix="hotrow-") as scratch,
    ):
        descriptors = [reply.fileno(), stage.fileno()]
        import_path = os.pathsep.join(filter(None, sys.path))
        log_level = logging.getLogger("hotrow").getEffectiveLevel()
        setup = (os.getpid(), *descriptors, log_level, show_output)
        child = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child._main()"],
            input=pickle.dumps(setup) + pickle.dumps(function),
            env=os.environ | {"PYTHONPATH": import_path, "TMPDIR": scratch},
            stdout=subprocess.DEVNULL,
            stderr=None if show_output else subprocess.PIPE,
            pass_fds=descriptors,
        )
        reply.seek(0)
        # A reply counts even if a library then crashed while the interpreter shut down.
        if not (pickled := reply.read()):
            activity = os.fsdecode(stage.read()) or "starting"
            crash = _describe_crash(child.returncode, activity, child.stderr or b"")
            raise HotrowError(f"{subject}: {crash}")
    result: _Result
    result, error, warned, logged = pickle.loads(pickled)
    for level, message in logged:
        logger.log(level, "%s", message)
    for message in warned:
        warn(message)
    if error is not None:
        raise error
    return result


def _main() -> None:
    global _stage_descriptor
    parent, reply_descriptor, _stage_descriptor, log_level, show_output = pickle.load(
        sys.stdin.buffer
    )
    # The child must not go on writing after its parent has been killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)
    # Ctrl-C reaches both processes. The parent reports it, so the child ends without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    log_to_console(log_level)
    log = logging.handlers.BufferingHandler(sys.maxsize)
    if not show_output:
        logging.getLogger("hotrow").handlers = [log]
    result: object = None
    error: Exception | None = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HotrowWarning)
        try:
            result = pickle.load(sys.stdin.buffer)()
        except (HotrowError, OSError) as raised:
            error = raised
        except MemoryError:
            error = MemoryError()
    warned = dict.fromkeys(str(each.message) for each in caught if each.category is HotrowWarning)
    logged = [(record.levelno, record.getMessage()) for record in log.buffer]
    with os.fdopen(reply_descriptor, "wb") as reply:
        reply.write(pickle.dumps((result, error, list(warned), logged)))
