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
            m.embedding_storage_per_table[i] if m.embedding_storage_per_table else "fp32",
            not config.supportlonglong,
        )
        for m in config.models
        for i, width in enumerate(m.embedding_vecsize_per_table)
    ]


def by_core(path):
    return [
        (t.model, t.name, Path(t.folder), t.width, t.default_value, t.storage, t.keys_are_32_bit)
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
        ("m", "sparse_embedding0", tmp_path / "a", 4, -7.5, "fp32", True),
        ("m", "sparse_embedding1", Path("/b"), 1, 0, "fp32", True),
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


def test_a_byte_order_mark_is_skipped(read, tmp_path):
    path = write_config(tmp_path / "c.json", model_entry("t", 4))
    expected = read(path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert read(path) == expected


@pytest.mark.parametrize(
    ("key", "value", "found"),
    [
        ("model", "a/b", '"a/b"'),
        ("model", None, "required"),
        ("sparse_files", "t", '"t"'),
        ("embedding_vecsize_per_table", [0], "found 0"),
        ("embedding_vecsize_per_table", ["4"], '"4"'),
        ("embedding_vecsize_per_table", [4, 4], "2"),
        ("default_value_for_each_table", [1e39], "found 1e+39"),
        ("deployed_device_list", [-1], "found -1"),
        ("gpucacheper", 20, "found 20"),
        ("gpucache", "true", '"true"'),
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
    [None, True, -1, 0, 1, 3, 0.5, 2.0, 2**70, "", "x", "a b", "uvm", "host", "int8"]
)
KEYS = [
    *model_entry("t", 4),
    *("embedding_table_names", "embedding_storage_per_table", "gpucache_bytes_per_table"),
    *("gpucache", "gpucacheper", "embedding_cache_type", "index_placement", "init_ec"),
    *("use_static_table", "enable_pagelock"),
]


@pytest.mark.parametrize("key", KEYS)
@given(value=SCALARS | st.lists(SCALARS, max_size=2))
def test_the_readers_agree_on_any_value(tmp_path, key, value):
    path = write_config(tmp_path / "c.json", model_entry("t", 4, **{key: value}))

    def outcome(read):
        try:
            return read(path)
        except HotrowError:
            return "refused"

    assert outcome(by_python) == outcome(by_core)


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


def test_an_outside_store_is_reported_as_unused(tmp_path):
    path = write_config(
        tmp_path / "c.json", model_entry("t", 4), persistent_db={"type": "rocks_db"}
    )
    with pytest.warns(HotrowWarning, match="persistent_db .* has no effect"):
        read_config(path)
