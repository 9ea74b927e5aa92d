"""A table, its log and, with a GPU, its cache, under any order of what can happen to them."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hotrow import HotrowError
from support.tables import AWKWARD_KEYS, STORAGES, make_case
from support.updates import Mirror

KEYS = st.lists(st.integers(0, 40) | st.sampled_from(AWKWARD_KEYS), max_size=16)


class TableAndDictionary(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.folder, self.table = device, tempfile.TemporaryDirectory(), None

    @initialize(
        storage=st.sampled_from(STORAGES),
        spare=st.sampled_from([3, 12, 100]),
        cached=st.sampled_from([0, 0.3, 1]),
        index=st.sampled_from(["gpu", "host"]),
    )
    def write(self, storage, spare, cached, index):
        options = {"spare_rows_per_table": [spare], "gpucacheper": cached, "index_placement": index}
        self.case = make_case(Path(self.folder.name), 20, 3, storage, np.arange(20), **options)
        self.mirror = Mirror(self.case, storage)
        self.versions = {0: dict(self.mirror.rows)}
        self.table = self.case.open()

    def change(self, log_a_version):
        """Either all of it is served, or it is refused and nothing has changed."""
        live = self.mirror.live
        before = live.log.version
        try:
            live.wait_until_served(version := log_a_version())
        except HotrowError as error:
            assert "Nothing was changed" in str(error) and live.log.version == before
        else:
            assert version == before + 1
            self.versions[version] = dict(self.mirror.rows)

    @rule(upserted=KEYS, deleted=KEYS)
    def update(self, upserted, deleted):
        self.change(lambda: self.mirror.update(upserted, sorted(set(deleted) - set(upserted))))

    @rule(choice=st.integers(0, 9))
    def roll_back(self, choice):
        kept = [0, *(record.version for record in self.mirror.live.log.records)]
        wanted = kept[choice % len(kept)]

        def roll():
            version = self.mirror.live.roll_back(wanted)
            self.mirror.rows = dict(self.versions[wanted])
            return version

        self.change(roll)

    @rule(keep=st.integers(0, 2))
    def compact(self, keep):
        self.mirror.live.compact(keep)

    @precondition(lambda self: self.mirror.live.log.records)
    @rule(tail=st.binary(min_size=1, max_size=80))
    def kill_a_writer(self, tail):
        with (self.mirror.live.log.folder / "updates.log").open("ab") as log:
            log.write(tail)

    @rule(upserted=KEYS)
    def restart(self, upserted):
        self.table = None
        self.update(upserted, [])
        self.table = self.case.open()

    @rule(keys=KEYS)
    def make_hot(self, keys):
        self.mirror.seen.update(keys)
        self.table.lookup(np.tile(np.array(keys, np.int64), 200), self.device)

    @invariant()
    def gives_the_dictionarys_rows(self):
        self.mirror.check(self.table, self.device)
        assert self.table.host.version == max(self.versions)

    def teardown(self):
        self.table = None
        self.folder.cleanup()


def test_any_history(device):
    options = settings(max_examples=settings().max_examples // 2, stateful_step_count=25)
    run_state_machine_as_test(lambda: TableAndDictionary(device), settings=options)
