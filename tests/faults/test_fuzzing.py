"""Our parsers, on damaged copies of sound files. HOTROW_TEST_EXAMPLES sets how many.

A parser may refuse with a HotrowError. It may not fail in another way, or read wrong rows.
"""

import contextlib
import json
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import read_delta
from hotrow.hps_config.config import read_config
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.serving.triton.repository.model_config import model_config
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from support.cli import hotrow_error
from support.graphs import save_model, weights
from support.tables import DEFAULT, assert_same_bits, make_case, model_entry
from support.updates import Mirror, live_table

pytestmark = pytest.mark.filterwarnings("ignore::hotrow.common.errors.HotrowWarning")

EDGES = [-1, 0, 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64, 1e39, 0.5, 1e-320, 10**400]
WORDS = ["", "..", "/", "a\0b", "s3://", "s3://a\nb", "é" * 300, "\ud800", "redis", "static"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from(EDGES + WORDS) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
PLACE = st.integers(0, 2**16)
REPLACEMENTS = st.lists(st.tuples(PLACE, VALUES), min_size=1, max_size=2)
SPLICES = st.lists(
    st.tuples(PLACE, st.integers(0, 9), st.binary(max_size=9) | st.none()), min_size=1, max_size=3
)
CONFIG = {
    "supportlonglong": True,
    "store_timeout_ms": 10,
    "volatile_db": {"type": "hash_map", "overflow_margin": 5, "num_partitions": 2},
    "persistent_db": {"type": "disabled"},
    "update_source": {"type": "null"},
    "models": [
        model_entry(
            "table",
            4,
            embedding_table_names=["t"],
            embedding_storage_per_table=["fp16"],
            embedding_cache_type="dynamic",
            gpucacheper=0.5,
            gpucache_bytes_per_table=[10**9],
            spare_rows_per_table=[9],
            processes_per_gpu=1,
            refresh_interval=1,
            served_as="m",
        )
    ],
}


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def with_values(document, replacements):
    def places(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from places(item) if isinstance(item, dict | list) else ()

    document = json.loads(json.dumps(document))
    everywhere = list(places(document))
    for number, value in replacements:
        parent, key = everywhere[number % len(everywhere)]
        parent[key] = value
    return json.dumps(document).encode()


def spliced(data, splices):
    """None cuts the file off."""
    for place, length, new in splices:
        at = place % (len(data) + 1)
        data = data[:at] if new is None else data[:at] + new + data[at + length :]
    return data


def or_none(read, *arguments):
    with contextlib.suppress(HotrowError):
        return read(*arguments)


@given(
    REPLACEMENTS.map(lambda each: with_values(CONFIG, each))
    | st.builds(
        spliced, st.sampled_from(["utf-8", "utf-16"]).map(json.dumps(CONFIG).encode), SPLICES
    )
)
@example(json.dumps(CONFIG).encode().replace(b"true", b"tr\xffe"))
def test_configurations(text):
    with scratch() as folder:
        (path := folder / "hps.json").write_bytes(text)
        config, tables = or_none(read_config, path), or_none(_native.read_config, str(path))
        for table in tables or []:
            if shape := or_none(_native.shape_table, table, 1000):
                or_none(_native.plan_cache, table, shape, 2**30)
        if config and tables:
            assert [(t.model, t.name, Path(t.folder), t.width) for t in tables] == [
                (m.model, m.table_name(i), m.table_folder(i, path), width)
                for m in config.models
                for i, width in enumerate(m.embedding_vecsize_per_table)
            ]


@given(st.sampled_from(["manifest.json", "features.json"]), REPLACEMENTS | SPLICES)
def test_a_bundles_documents(fixtures, name, damage):
    with scratch() as folder:
        path = shutil.copytree(fixtures / "bundle_v1", folder / "b") / name
        sound, is_splice = path.read_bytes(), len(damage[0]) == 3
        path.write_bytes(
            spliced(sound, damage) if is_splice else with_values(json.loads(sound), damage)
        )
        with contextlib.suppress(HotrowError):
            bundle = Bundle.open(path.parent)
            deployment = deploy_bundle(bundle, ServeOverrides("onnxruntime"), Capabilities())
            assert model_config(deployment, 1, folder).encode().startswith(b'name: "fixture"')
            bundle.verify_checksums()


@given(st.sampled_from(["key", "emb_vector", "hot_keys"]), SPLICES)
def test_tables(name, splices):
    with scratch() as folder:
        case, table = make_case(folder, 12, 2), folder / "table"
        _native.write_hot_keys(str(table), case.keys[:3])
        (table / name).write_bytes(spliced((table / name).read_bytes(), splices))
        or_none(_native.read_hot_keys, str(table))
        or_none(read_delta, table, 2)
        key_bytes, vector_bytes = ((table / n).read_bytes() for n in ("key", "emb_vector"))
        if not key_bytes or len(key_bytes) % 8 or len(key_bytes) != len(vector_bytes):
            with pytest.raises(HotrowError, match=r"found \d+ bytes, expected"):
                case.open()
            return
        keys, vectors = np.frombuffer(key_bytes, "<i8"), np.frombuffer(vector_bytes, "<f4")
        rows = dict(zip(keys.tolist(), vectors.reshape(-1, 2), strict=True))
        assert_same_bits(case.open().lookup(np.array(list(rows))), np.array(list(rows.values())))


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A table with three versions in its log, all the keys, and each version's rows for them."""
    case = make_case(folder := tmp_path_factory.mktemp("logged"), 12, 2)
    mirror = Mirror(case)
    states = [dict(mirror.rows)]
    for _ in range(3):
        mirror.churn(2)
        states.append(dict(mirror.rows))
    keys = sorted(mirror.seen)
    versions = [np.float32([rows.get(key, [DEFAULT] * 2) for key in keys]) for rows in states]
    return folder, np.array(keys), versions, mirror.live.log.records


def use_log(folder):
    live = live_table(folder / "hps.json")
    live.log.offsets()
    live.roll_back(0)
    live.compact(keep=1)


@given(SPLICES)
def test_a_damaged_log_gives_one_of_its_versions_or_an_error(logged, splices):
    source, keys, versions, _ = logged
    with scratch() as folder:
        log = shutil.copytree(source, folder / "t") / "table" / "updates.log"
        log.write_bytes(spliced(log.read_bytes(), splices))
        if table := or_none(Table.open, folder / "t" / "hps.json", "m", 0):
            assert_same_bits(table.lookup(keys), versions[table.host.version])
        del table
        or_none(use_log, folder / "t")


def crc(data):
    return _native.crc32c(np.frombuffer(data, np.uint8), 0)


@given(
    st.integers(0, 2),
    st.tuples(*[st.none() | st.integers(0, 9) | st.sampled_from([2**31, 2**63, 2**64 - 1])] * 3),
    st.none() | VALUES.map(json.dumps).map(str.encode) | st.binary(max_size=9),
)
@example(2, (None, None, None), b"[1]")
@example(2, (None, None, None), b'{"offsets": 1}')
@example(0, (None, None, None), b"\1\0\0\0\0")
@example(2, (2**64 - 1, None, None), None)
def test_a_forged_log_whose_checksums_match(logged, number, fields, note):
    source, keys, _, records = logged
    with scratch() as folder:
        log = shutil.copytree(source, folder / "t") / "table" / "updates.log"
        data, record = log.read_bytes(), records[number]
        sound = (record.version, record.upserts, record.deletes)
        version, upserts, deletes = (
            old if new is None else new for old, new in zip(sound, fields, strict=True)
        )
        note = data[record.note_offset : record.keys_offset] if note is None else note
        body = note + data[record.keys_offset :]
        rows_at = len(note) + 8 * (upserts + deletes)
        checksums = crc(body[:rows_at]), crc(body[rows_at : rows_at + 8 * upserts])
        header = struct.pack("<QQQIII4x", version, upserts, deletes, len(note), *checksums)
        log.write_bytes(
            data[: record.start] + b"DLTA" + struct.pack("<I", crc(header)) + header + body
        )
        if table := or_none(Table.open, folder / "t" / "hps.json", "m", 0):
            assert table.lookup(keys).shape == (len(keys), 2)
        del table
        or_none(use_log, folder / "t")


def test_a_tensor_of_a_type_narrower_than_a_byte_with_too_little_data(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { r = Gather(t, k) c = Cast<to=1>(s) y = Add(r, c) }"
    model = onnx.load(path := save_model(tmp_path, text, t=weights(9, 4), s=weights(4)))
    short = next(tensor for tensor in model.graph.initializer if tensor.name == "s")
    short.data_type, short.raw_data = onnx.TensorProto.INT4, b"\1"
    onnx.save(model, path)
    assert "not valid" in hotrow_error("convert", path, "--min-rows=1", "--out", tmp_path / "b")
