"""Releases on disk: their numbers, their history, and what a crash leaves of one."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin.updates.live_model import LiveModel
from hotrow.plugin.updates.stored_table import StoredTable
from hotrow.plugin.updates.writer import KEPT_VERSIONS, LogWriter
from support.long_run import IS_LONG_RUN
from support.releases import (
    KEYS,
    Releaser,
    request,
    rows_of,
    stamps_in,
    write_weights,
)
from support.serving import compile_preload
from support.tables import files_in, make_case
from support.updates import Mirror


@pytest.fixture
def bundle(stamped_original, tmp_path):
    return shutil.copytree(stamped_original, tmp_path / "bundle")


def loaded(bundle):
    """What a server that starts now gives."""
    return hotrow.load(bundle, "onnxruntime").predict(request())


STEPS = st.lists(
    st.sampled_from(["abw", "ab", "aw", "a", "b", "w", "kafka"]) | st.integers(0, 9), max_size=6
)


@settings(max_examples=int(os.environ.get("HOTROW_TEST_EXAMPLES", 40)) // 5)
@given(STEPS)
def test_every_version_loads_and_can_be_rolled_back_to(stamped_original, tmp_path_factory, steps):
    bundle = shutil.copytree(stamped_original, tmp_path_factory.mktemp("steps") / "bundle")
    releaser = Releaser(bundle)
    for step in steps:
        if step == "kafka":
            releaser.update_alone("a")
        elif isinstance(step, int):
            numbers = [version.number for version in releaser.model.history()]
            releaser.roll_back(numbers[step % len(numbers)])
        else:
            releaser.release(step)
    assert releaser.check(loaded(bundle)) == len(steps)
    assert releaser.model.history()[-1] == releaser.model.latest()


def test_the_history_says_what_each_version_changed(bundle):
    releaser = Releaser(bundle)
    releaser.release("a")
    assert not (bundle / "releases").exists()
    for parts in "abw", "w", "b":
        releaser.release(parts)
    releaser.roll_back(1)
    history = [
        (each.number, each.source, "".join(each.changes), each.has_new_weights)
        for each in LiveModel(Bundle.open(bundle)).history()
    ]
    assert history == [
        (0, "", "", False),
        (1, "test", "a", False),
        (2, "test", "ab", True),
        (3, "test", "", True),
        (4, "test", "b", False),
        (5, "rollback to 1", "ab", True),
    ]


def test_logs_from_before_releases_count_as_versions_of_the_model(bundle):
    releaser = Releaser(bundle)
    for table in "aba":
        releaser.update_alone(table)
    assert [each.number for each in releaser.model.history()] == [0, 3]
    releaser.release()
    with pytest.raises(HotrowError, match="no version 2; choose one of 0, 3, 4"):
        releaser.roll_back(2)
    releaser.roll_back(3)
    assert releaser.check(loaded(bundle)) == 5


_RELEASE = """
import os, sys
from pathlib import Path
import numpy as np
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin.updates.live_model import LiveModel

bundle, weights = map(Path, sys.argv[1:])
deltas = {name: Delta.of(np.arange(200), np.load(weights.parent / f"{name}.npy")) for name in "ab"}
for line in sys.stdin:
    os.environ["FAULT_KIND"], os.environ["FAULT_AT"] = line.split()
    if not (child := os.fork()):
        os.setsid()
        try:
            LiveModel(Bundle.open(bundle)).release(deltas, weights, source="test")
        except (HotrowError, OSError):
            os._exit(1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_a_kill_or_a_full_disk_at_any_write_leaves_a_whole_version(bundle, tmp_path):
    releaser, log = Releaser(bundle), tmp_path / "changes"
    releaser.release()
    saved = shutil.copytree(bundle, tmp_path / "saved")
    (tmp_path / "weights").mkdir()
    weights = write_weights(bundle, 2, tmp_path / "weights")
    for name in "ab":
        np.save(tmp_path / name, rows_of(name, 2))
    variables = {
        "LD_PRELOAD": compile_preload("faulty_disk", tmp_path, area="faults"),
        "FAULT_FOLDER": str(bundle),
        "FAULT_LOG": str(log),
    }
    command = [sys.executable, "-c", _RELEASE, bundle, weights]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as writer:

        def release(kind, at):
            shutil.rmtree(bundle)
            shutil.copytree(saved, bundle)
            log.write_bytes(b"")
            print(kind, at, file=writer.stdin, flush=True)
            return int(writer.stdout.readline())

        assert release("kill", 2**62) == 0
        changes = len(log.read_text().split())
        stride = 1 if IS_LONG_RUN else 3
        faults = [(kind, at) for kind in ("kill", "full") for at in range(changes)][::-stride]
        outcomes = set()
        for kind, at in faults:
            status = release(kind, at)
            assert status == -signal.SIGKILL or kind == "full"
            outputs = loaded(bundle)
            version = outputs.version
            assert stamps_in(outputs) == dict.fromkeys("abw", version), (kind, at)
            assert version == 2 or (version == 1 and status != 0)
            assert StoredTable.open(bundle / "tables" / "b").version == version
            outcomes.add((kind, version))
            # Kafka's consumer, and then a release, go on from whatever was left.
            after = Releaser(bundle)
            after.stamps = {version: stamps_in(outputs)}
            after.update_alone("b")
            after.release("aw")
            for name in "ab":
                table = StoredTable.open(bundle / "tables" / name)
                assert table.version == version + 1
    assert {("kill", 1), ("kill", 2), ("full", 1)} <= outcomes


def test_a_running_model_takes_a_release_whose_writer_died_after_the_commit(bundle, monkeypatch):
    releaser, model = Releaser(bundle), hotrow.load(bundle, "onnxruntime")
    with monkeypatch.context() as patch:
        patch.setattr(LogWriter, "seal", lambda *_, **__: None)
        releaser.release()
    assert (bundle / "tables/a/updates.log").read_bytes()[32:80] == bytes(48)
    assert releaser.check(model.predict(request())) == 1
    releaser.release("bw")
    assert releaser.check(model.predict(request())) == 2


def test_a_refusal_of_any_part_changes_nothing(bundle):
    releaser = Releaser(bundle)
    first = releaser.release()
    releaser.release("w")
    before, good = files_in(bundle), Delta.of(KEYS, rows_of("a", 9))
    for deltas, options, message in [
        ({"a": good, "c": good}, {}, "no table c, only a, b"),
        ({"a": good, "b": Delta.of([1], [[np.nan] * 4])}, {}, "table b: .*key 1"),
        ({"a": good, "b": Delta.of([1], [[1.0]])}, {}, "table b: the rows have width 1"),
        ({"a": good}, {"expected": first}, "other weights have been released"),
        ({}, {}, "nothing to release"),
    ]:
        with pytest.raises(HotrowError, match=message):
            releaser.model.release(deltas, source="test", **options)
    assert files_in(bundle) == before


@pytest.mark.parametrize(
    ("accident", "message"),
    [
        (lambda b: (b / "tables/b/updates.log").unlink(), "lacks the rows of version 1"),
        (lambda b: os.truncate(b / "tables/b/updates.log", 32), "lacks the rows of version 1"),
        (lambda b: os.truncate(b / "releases/releases.json", 50), "releases.json: not valid JSON"),
        (lambda b: _edit_list(b, bundle_id="other"), "belong to another bundle"),
        (lambda b: _edit_list(b, format_version=2), "upgrade hotrow"),
        (lambda b: _edit_list(b, releases=[{"version": 1, "weights": "../x"}]), "weights"),
    ],
)
def test_a_part_of_a_release_is_never_served(bundle, accident, message):
    Releaser(bundle).release()
    accident(bundle)
    with pytest.raises(HotrowError, match=message):
        loaded(bundle)
    with pytest.raises(HotrowError, match=message):
        Releaser(bundle).model.latest()


def _edit_list(bundle, **changes):
    path = bundle / "releases/releases.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_old_weights_and_releases_go_and_the_recent_ones_stay(bundle):
    releaser = Releaser(bundle)
    for _ in range(40):
        releaser.release("aw")
    assert len(list((bundle / "releases").glob("*/model.onnx"))) == KEPT_VERSIONS + 1
    assert [each.number for each in releaser.model.history()] == [0, *range(30, 41)]
    releaser.roll_back(30)
    releaser.model.compact(keep=1)
    assert [each.number for each in releaser.model.history()] == [0, 40, 41]
    assert releaser.check(loaded(bundle)) == 41
    releaser.roll_back(0)
    assert releaser.check(loaded(bundle)) == 42


def test_a_log_compacts_itself_under_a_running_table(tmp_path):
    case = make_case(tmp_path, 2000, 32)
    table, mirror, sizes = case.open(), Mirror(case), []
    for _ in range(45):
        mirror.update(case.keys)
        sizes.append((mirror.live.log.folder / "updates.log").stat().st_size)
    assert max(sizes) < (2 * KEPT_VERSIONS + 4) * sizes[0]
    assert len(mirror.live.log.records) > KEPT_VERSIONS
    mirror.check(table)
    del table
    mirror.check(case.open())


def test_releases_get_the_mode_of_the_graph(bundle):
    (bundle / "model.onnx").chmod(0o640)
    Releaser(bundle).release()
    assert {path.stat().st_mode & 0o777 for path in files_in(bundle / "releases")} == {0o640}


def test_stored_releases_open(fixtures, tmp_path):
    bundle = shutil.copytree(fixtures / "releases_v1", tmp_path / "bundle")
    outputs = loaded(bundle)
    assert (outputs.version, stamps_in(outputs)) == (3, {"a": 3, "b": 3, "w": 2})
    LiveModel(Bundle.open(bundle)).roll_back(1)
    assert stamps_in(loaded(bundle)) == {"a": 1, "b": 0, "w": 0}
