import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable
from support.tables import DEFAULT, as_stored, assert_same_bits


def live_table(config, **options):
    return LiveTable(_native.find_table(str(config), "m", 0), **options)


class Mirror:
    """Updates a case's table, and a dictionary beside it."""

    def __init__(self, case, storage="fp32"):
        self.live, self.storage = live_table(case.config), storage
        self.width, self.random = case.rows.shape[1], np.random.default_rng(3)
        self.rows = dict(zip(case.keys.tolist(), case.rows, strict=True))
        self.seen = set(self.rows)

    def update(self, keys, deleted=(), **options):
        """Returns when every running server has it, unless forced."""
        vectors = self.random.standard_normal((len(keys), self.width), np.float32)
        delta = Delta.of(keys, vectors, deleted)
        version = self.live.update(delta, "test", **options)
        self.note(delta)
        if not options:
            self.live.wait_until_served(version)
        return version

    def note(self, delta):
        for key in delta.deleted.tolist():
            self.rows.pop(key, None)
        stored = as_stored(delta.vectors, self.storage)
        self.rows.update(zip(delta.keys.tolist(), stored, strict=True))
        self.seen.update(delta.keys.tolist(), delta.deleted.tolist())

    def churn(self, count):
        """Rewrites, adds and deletes `count` keys each."""
        held = self.random.permutation(list(self.rows))
        new = self.random.integers(-(2**63), 2**63, count)
        return self.update(np.concatenate([held[:count], new]), held[count : 2 * count])

    def expected(self):
        keys, absent = list(self.seen), np.full(self.width, DEFAULT, np.float32)
        return np.array(keys), np.array([self.rows.get(key, absent) for key in keys])

    def check(self, table, device=None):
        keys, rows = self.expected()
        assert_same_bits(table.lookup(keys, device), rows)


_SERVER = """
import sys
import numpy as np
from hotrow.plugin.lookup.table import Table
table = Table.open(sys.argv[1], "m", 0)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


@contextmanager
def other_processes(config, count=1):
    """Each holds `table`, and has an `ask` that evaluates an expression there."""
    environment = os.environ | {"HOTROW_TABLE_OWNER": str(os.getpid())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _SERVER, config]
    children = [subprocess.Popen(command, env=environment, **pipes) for _ in range(count)]
    try:
        for child in children:

            def ask(expression, child=child):
                print(expression, file=child.stdin, flush=True)
                return eval(child.stdout.readline())

            child.ask = ask
            assert ask("table.config.model == 'm'")
        yield children
    finally:
        for child in children:
            child.kill()
            child.communicate()
