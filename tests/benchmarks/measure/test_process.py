import subprocess
import sys

from hotrow.benchmarks.measure.process import tree_anonymous_bytes

HOLDS_100_MB = "held = b'x' * 100_000_000; print(flush=True); input()"


def test_the_memory_of_a_child_process_is_counted():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HOLDS_100_MB!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent], **pipes) as process:
        process.stdout.readline()
        used = tree_anonymous_bytes(process.pid)
        process.communicate(b"\n")
    assert 100e6 < used < 200e6
    assert tree_anonymous_bytes(process.pid) == 0
