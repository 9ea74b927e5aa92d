"""Runs hotrow's commands, each in a process of its own.

Importing libraries takes most of a short command's time, so a command is forked from a process that
has them already. `COMMAND` and `fresh=True` start a new interpreter instead.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

COMMAND = [sys.executable, "-m", "hotrow"]


def _startup_environment():
    """The variables that the loader, the interpreter or a library may read as it starts."""
    prefixes = ("LD_", "PYTHON", "LANG", "LC_", "HOME", "TMP", "CUDA_", "NUMBA_", "OMP_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


class _ForkServer:
    def __init__(self):
        self._process, self._environment, self._lock = None, None, threading.Lock()
        atexit.register(self._stop)

    def run(self, arguments):
        """Returns None if the server is busy, or the test has changed what it started with."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._process is None:
                self._start()
            return self._ask(arguments) if _startup_environment() == self._environment else None
        except BaseException:
            self._stop()
            raise
        finally:
            self._lock.release()

    def _start(self):
        program = Path(__file__).with_name("fork_server.py")
        self._environment = _startup_environment()
        self._process = subprocess.Popen(
            [sys.executable, "-P", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def _stop(self):
        if self._process:
            with self._process:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process = None

    def _ask(self, arguments):
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
            request = {
                "arguments": arguments,
                "folder": str(Path.cwd()),
                "environment": dict(os.environ),
                "outputs": [out.name, errors.name],
            }
            print(json.dumps(request), file=self._process.stdin, flush=True)
            status = int(self._process.stdout.readline())
            return subprocess.CompletedProcess(arguments, status, out.read(), errors.read())


_fork_server = _ForkServer()


def _run(arguments, fresh=False):
    arguments = list(map(str, arguments))
    # ThreadSanitizer ends a forked process that starts a thread.
    fresh = fresh or "HOTROW_TEST_SANITIZER" in os.environ
    done = None if fresh else _fork_server.run(arguments)
    return done or subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def hotrow(*arguments, fresh=False):
    """Run a command that must succeed, and return all that it printed."""
    done = _run(arguments, fresh)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def hotrow_error(*arguments):
    """Run a command that must fail cleanly, and return its message."""
    done = _run(arguments)
    assert done.returncode > 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr


def read_scores(path):
    header, *rows = path.read_text().splitlines()
    assert header == "score"
    return np.array(rows, np.float32)
