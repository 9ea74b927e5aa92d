"""A failed CUDA context fails lookups, and does not hold up the table's updates."""

import subprocess
import sys

import pytest

from support.graphs import weights
from support.serving import lookup_bundle

# A device-side assertion fails the context for good, so this needs a process of its own.
SCRIPT = """
import contextlib, sys, numpy as np, pytest, torch, hotrow
from hotrow.bundle.delta import Delta
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.plugin.updates.live import LiveTable
from support.waiting import eventually

table = Table.open(sys.argv[1] + "/hps.json", "m", 0)
model = hotrow.load(sys.argv[1], "torch", device=0)
model.predict({"k": [[1, 2]]})
with contextlib.suppress(RuntimeError):
    torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
assert "the cache on GPU 0 has failed" in eventually(_native.gpu_fault)
with pytest.raises(_native.DeviceError):
    model.predict({"k": [[1, 2]]})
with pytest.raises(_native.DeviceError):
    table.lookup(np.array([1]), 0)
live = LiveTable(table.config)
for value in range(4):
    live.wait_until_served(live.update(Delta.of([1], np.full((1, 4), value)), "test"))
    assert table.lookup(np.array([1])).tolist() == [[value] * 4]
print("went on")
"""


@pytest.mark.gpu
def test_lookups_fail_and_updates_go_on(tmp_path, pytestconfig):
    bundle = lookup_bundle(tmp_path, weights(500, 4))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, bundle],
        cwd=pytestconfig.rootpath / "tests",
        capture_output=True,
        text=True,
    )
    assert "went on" in done.stdout, done.stderr
