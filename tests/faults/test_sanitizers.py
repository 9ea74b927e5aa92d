"""Under `make sanitize`: a fault that is planted in the core's input must be reported."""

import os
import subprocess
import sys

import pytest

from support.tables import make_case

# A lookup is short enough to stay in ThreadSanitizer's history, or its report would lack the stack.
_PLANT = """
import ctypes, sys, threading
import numpy as np
from hotrow.plugin import _native
table = _native.HostTable.open(_native.find_table(sys.argv[1], "m", 0), None)
keys = np.zeros(2000, np.int64)
weights = np.ones(1000 if sys.argv[2] == "address" else 2000, np.float32)
pooling = _native.Pooling(_native.Combiner.sum, 1, 0, weights.ctypes.data, None)

reader = threading.Thread(target=lambda: [table.lookup(keys, 0.0, pooling) for _ in range(5000)])
reader.start()
while reader.is_alive():
    ctypes.memset(weights.ctypes.data, 0, weights.nbytes)
"""


def test_the_sanitised_core_is_the_one_that_runs(tmp_path):
    if not (sanitizer := os.environ.get("HOTROW_TEST_SANITIZER")):
        pytest.skip("runs under `make sanitize`")
    command = [sys.executable, "-c", _PLANT, make_case(tmp_path).config, sanitizer]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    assert {"address": "heap-buffer-overflow", "thread": "data race"}[sanitizer] in report
    assert "plugin/core/lookup/host_lookup.cpp" in report
