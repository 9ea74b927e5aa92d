"""One suite for both readers of the HPS JSON: Python's and the core's."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError
from hotrow.common.errors import HotrowWarning
from hotrow.hps_config.config import read_config
from hotrow.plugin import _native
from support.tables import model_entry, write_config


def by_python(path):
    with warnings.catch_warnings(action="ignore", category=HotrowWarning):
        config = read_config(path)
    return [
        (
            m.model,
            m.table_name(i),
            m.table_folder(i, path),
            width,
            np.float32(m.default_value(i)),
            (
                m.embedding_storage_per_table
                or ["int8" if m.fp8_quant and m.is_static else "fp32"] * 9
            )[i],
            not config.supportlonglong,
            config.is_tiered(m),
            config.is_tiered(m) or config.update_source.type != "null",
        )
        for m in config.models
        for i, width in enumerate(m.embedding_vecsize_per_table)
    ]


def by_core(path):
    return [
        (
            t.model,
            t.name,
            Path(t.folder),
            t.width,
            t.default_value,
            t.storage,
            t.keys_are_32_bit,
            t.is_tiered,
            t.needs_store,
        )
        for t in _native.read_config(str(path))
    ]


@pytest.fixture(params=[by_python, by_core])
def read(request):
    return request.param


def test_defaults(read, tmp_path):
    entry = model_entry("a", 4) | {
        "sparse_files": ["a", "/b"],
        "embedding_vecsize_per_table": [4, 1],
        "maxnum_catfeature_query_per_table_per_sample": [2, 3],
        "a_key_of_some_other_tool": [1],
    }
    assert read(write_config(tmp_path / "c.json", entry, supportlonglong=False)) == [
        ("m", "sparse_embedding0", tmp_path / "a", 4, -7.5, "fp32", True, False, False),
        ("m", "sparse_embedding1", Path("/b"), 1, 0, "fp32", True, False, False),
    ]


def test_a_path_is_tried_beside_the_file_and_then_from_the_working_folder(
    read, tmp_path, monkeypatch
):
    for folder in ("configs", "t"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    path = write_config(tmp_path / "configs" / "c.json", model_entry("t", 4))
    assert read(path)[0][2] == tmp_path / "t"
    (tmp_path / "configs" / "t").mkdir()
    assert read(path)[0][2] == tmp_path / "configs" / "t"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(read, tmp_path, encoding):
    path = write_config(tmp_path / "c.json", model_entry("tables/é😀", 4))
    expected = read(path)
    text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
    path.write_text("\ufeff" + text.replace("/", "\\\\"), encoding=encoding, newline="\r\n")
    assert read(path) == expected


def test_a_url_has_a_folder_among_the_downloads(read, tmp_path, monkeypatch):
    path = write_config(tmp_path / "c.json", model_entry("s3://bucket/a/t", 4))
    monkeypatch.setenv("HOME", "/home/h")
    assert read(path)[0][2] == Path("/home/h/.cache/hotrow/tables/s3/bucket/a/t")
    monkeypatch.setenv("HOTROW_DOWNLOADS", "/d")
    assert read(path)[0][2] == Path("/d/s3/bucket/a/t")
    with pytest.raises(HotrowError, match=r"without '\.\.'"):
        read(write_config(path, model_entry("s3://bucket/../../t", 4)))


MAPS = [
    kind + name
    for kind in ("", "parallel_", "multi_process_")
    for name in ("hash_map", "hashmap", "hash", "map")
]


@pytest.mark.parametrize(
    ("section", "names", "tiered_and_needs_store"),
    [
        ("volatile_db", [*MAPS, "disabled", "disable", "none", None], (False, False)),
        ("volatile_db", ["redis_cluster", "redis"], (True, True)),
        ("persistent_db", ["disabled", "disable", "none", None], (False, False)),
        ("persistent_db", ["rocks_db", "rocksdb", "rocks"], (True, True)),
        ("update_source", ["null", "none", None], (False, False)),
        ("update_source", ["kafka_message_queue", "kafka_mq", "kafka"], (False, True)),
    ],
)
def test_every_spelling_of_a_store(read, tmp_path, section, names, tiered_and_needs_store):
    for name in names:
        path = write_config(tmp_path / "c.json", model_entry("t", 4), **{section: {"type": name}})
        assert read(path)[0][-2:] == tiered_and_needs_store
    path = write_config(tmp_path / "c.json", model_entry("t", 4), **{section: {"type": "rediss"}})
    with pytest.raises(HotrowError, match=f'{section}.type: found "rediss", expected'):
        read(path)


def test_numbers_and_booleans_may_be_quoted_as_in_hps(read, tmp_path):
    quoted = {
        "embedding_vecsize_per_table": ["16"],
        "default_value_for_each_table": ["-0.5"],
        "deployed_device_list": ["0"],
        "use_static_table": "True",
        "fp8_quant": "1",
        "embedding_table_names": ["7"],
    }
    path = write_config(tmp_path / "c.json", model_entry("t", 4, **quoted), supportlonglong="false")
    assert read(path) == [("m", "7", tmp_path / "t", 16, -0.5, "int8", True, False, False)]


def test_the_default_number_of_partitions_is_the_same_on_every_machine(tmp_path):
    stores = {"volatile_db": {"overflow_margin": 10}, "persistent_db": {"type": "rocks"}}
    path = write_config(tmp_path / "c.json", model_entry("t", 4), **stores)
    assert read_config(path).volatile_db.num_partitions == 16
    assert _native.shape_table(_native.find_table(str(path), "m", 0), 1000).rows == 160


def test_fp8_gives_a_static_table_eight_bit_rows(read, tmp_path):
    for kind, storage in (("static", "int8"), ("dynamic", "fp32")):
        entry = model_entry("t", 4, fp8_quant=True, embedding_cache_type=kind)
        assert read(write_config(tmp_path / "c.json", entry))[0][5] == storage


@pytest.mark.parametrize(
    ("key", "value", "found"),
    [
        ("model", "a/b", '"a/b"'),
        ("model", None, "required"),
        ("sparse_files", "t", '"t"'),
        ("embedding_vecsize_per_table", [0], "found 0"),
        ("embedding_vecsize_per_table", ["four"], '"four"'),
        ("embedding_vecsize_per_table", [4, 4], "2"),
        ("default_value_for_each_table", [1e39], "found 1e+39"),
        ("deployed_device_list", [-1], "found -1"),
        ("gpucacheper", 20, "found 20"),
        ("gpucache", "yes", '"yes"'),
        ("embedding_cache_type", "dinamic", "dynamic"),
        ("embedding_storage_per_table", ["fp8"], "bf16"),
        ("gpucache_bytes_per_table", [0], "found 0"),
    ],
)
def test_a_bad_field_is_named(read, tmp_path, key, value, found):
    path = write_config(tmp_path / "c.json", model_entry("t", 4, **{key: value}))
    with pytest.raises(HotrowError) as error:
        read(path)
    assert all(part in str(error.value) for part in (str(path), "models[0]", key, found))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"supportlonglong" = true}', "line 2"),
        ("", "not valid JSON"),
        ("[1]", "expected an object"),
        ('{"models": []}', "supportlonglong"),
        ('{"supportlonglong": true, "models": []}', "models"),
        (
            json.dumps({"supportlonglong": True, "models": [model_entry("t", 4)] * 2}),
            "no other model",
        ),
    ],
)
def test_a_malformed_file_is_refused(read, tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(HotrowError, match=cause):
        read(tmp_path / "c.json")


def test_a_missing_file_is_named(read, tmp_path):
    with pytest.raises(HotrowError, match=r"none\.json: cannot open"):
        read(tmp_path / "none.json")


SCALARS = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        0.5,
        2.0,
        2**70,
        "",
        "x",
        "3",
        " 0.5",
        "1e999",
        "NaN",
        "True",
        "0",
        "a b",
        "uvm",
        "host",
        "int8",
        2**64 - 1,
        "oldest",
        "redis",
        "partitioned",
    ]
)
KEYS = [
    *model_entry("t", 4),
    *("embedding_table_names", "embedding_storage_per_table", "gpucache_bytes_per_table"),
    *("gpucache", "gpucacheper", "embedding_cache_type", "index_placement", "init_ec"),
    *("use_static_table", "enable_pagelock", "fp8_quant", "freeze_sparse", "served_as"),
    *("refresh_interval", "refresh_delay", "cache_refresh_percentage_per_iteration"),
    *("placement", "replicated_share", "processes_per_gpu"),
    *("spare_rows_per_table", "host_cache_bytes_per_table"),
]
VALUES = SCALARS | st.lists(SCALARS, max_size=2)


def assert_agreement(path):
    def outcome(read):
        try:
            return read(path)
        except HotrowError:
            return "refused"

    assert outcome(by_python) == outcome(by_core)


@pytest.mark.parametrize("key", KEYS)
@given(value=VALUES)
def test_the_readers_agree_on_any_value(tmp_path, key, value):
    assert_agreement(write_config(tmp_path / "c.json", model_entry("t", 4, **{key: value})))


@pytest.mark.parametrize(
    "place",
    [
        *("store_timeout_ms", "volatile_db", "persistent_db.type", "update_source.type"),
        *("volatile_db.type", "volatile_db.num_partitions", "volatile_db.initial_cache_rate"),
        *("volatile_db.overflow_margin", "volatile_db.overflow_policy"),
        "volatile_db.overflow_resolution_target",
    ],
)
@given(value=VALUES)
def test_the_readers_agree_on_the_stores(tmp_path, place, value):
    top, _, key = place.partition(".")
    section = {top: {key: value} if key else value}
    assert_agreement(write_config(tmp_path / "c.json", model_entry("t", 4), **section))


def test_hps_sample_configs(real_data):
    paths = sorted((real_data / "hps-configs").glob("*.json"))
    assert len(paths) > 1
    for path in paths:
        if path.name == "light.json":
            for read in (by_python, by_core):
                with pytest.raises(HotrowError, match="line 20"):
                    read(path)
        else:
            assert by_python(path) == by_core(path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.2, True, True)),
        ({"init_ec": False, "gpucacheper": 0.5}, (0.5, True, False)),
        ({"gpucache": False}, (0, True, True)),
        ({"embedding_cache_type": "uvm", "init_ec": False}, (0.2, False, True)),
        ({"embedding_cache_type": "static"}, (1, False, True)),
        ({"use_static_table": True, "enable_pagelock": True}, (0, False, True)),
    ],
)
def test_cache_types(tmp_path, settings, expected):
    path = write_config(tmp_path / "c.json", model_entry("t", 4, **settings))
    cache = _native.find_table(str(path), "m", 0).cache
    assert (cache.fraction, cache.adaptive, cache.start_warm) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"models": [model_entry("s3://key:hunter2@bucket/t", 4)]},
        {"models": [model_entry("https://127.0.0.1/t?token=hunter2", 4)]},
        {"volatile_db": [{"password": "hunter2"}]},
        {"volatile_db": "redis://:hunter2@127.0.0.1"},
        {"volatile_db": {"password": "hunter2<bad escape>"}},
    ],
)
def test_no_error_quotes_a_password(read, tmp_path, changes):
    path = write_config(tmp_path / "c.json", model_entry("t", 4), **changes)
    path.write_text(path.read_text().replace("<bad escape>", "\\q"))
    with pytest.raises(HotrowError) as refusal:
        read(path)
    assert "hunter2" not in str(refusal.value)
