import subprocess
import sys

import numpy as np

COMMAND = [sys.executable, "-m", "hotrow"]


def _run(arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def hotrow(*arguments):
    """Run a command that must succeed, and return all that it printed."""
    done = _run(arguments)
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
