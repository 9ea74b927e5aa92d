"""Limits of docs/safety.md on JSON, tables and batches are refused just past them."""

import json
import os

import pytest

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin import _native
from hotrow.serving.triton.repository.settings import ServingSettings
from support.tables import make_case, model_entry, write_config


@pytest.fixture(params=["python", "core"])
def read(request):
    return HpsConfig.read if request.param == "python" else lambda p: _native.read_config(str(p))


def test_json_depth(read, tmp_path):
    path = write_config(tmp_path / "c.json", model_entry("t", 4), volatile_db={"x": "HERE"})
    text = path.read_text()
    for depth in (64, 65, 10**6):
        path.write_text(text.replace('"HERE"', "[" * (depth - 2) + "]" * (depth - 2)))
        if depth == 64:
            assert read(path)
            continue
        with pytest.raises(HotrowError, match="expected at most 64 levels"):
            read(path)


def test_json_size_and_a_file_without_an_end(read, tmp_path):
    os.truncate(write_config(tmp_path / "c.json", model_entry("t", 4)), 2**26 + 1)
    with pytest.raises(HotrowError, match="found 67108865 bytes of JSON, expected at most"):
        read(tmp_path / "c.json")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(HotrowError, match="expected a regular file"):
        read(tmp_path / "pipe")


def test_paths_and_width(read, tmp_path):
    assert read(write_config(tmp_path / "c.json", model_entry("s3://" + "a" * 3995, 16384)))
    for path in ("s3://" + "a" * 3996, "s3://" + "a" * 10**6, "a\0b"):
        with pytest.raises(HotrowError, match=r"^.{,400}expected a path of at most 4000 bytes"):
            read(write_config(tmp_path / "c.json", model_entry(path, 4)))
    with pytest.raises(HotrowError, match=r"found 16385, .*16384"):
        read(write_config(tmp_path / "c.json", model_entry("t", 16385)))


def test_key_count(tmp_path):
    case = make_case(tmp_path, 10, 1)
    os.truncate(tmp_path / "table" / "key", 8 * 4_000_000_001)
    with pytest.raises(HotrowError, match="found 4000000001 keys, expected at most 4000000000"):
        case.open()


def test_batch_and_instances(bundle):
    config = json.loads((bundle / "hps.json").read_text())
    config["models"][0]["max_batch_size"] = 2**24 + 1
    (bundle / "hps.json").write_text(json.dumps(config))
    with pytest.raises(HotrowError, match="max_batch_size: found 16777217, expected at most"):
        Bundle.open(bundle)
    for key, most in (("max_batch", 2**24), ("instances", 1024)):
        assert ServingSettings(format_version=1).changed(**{key: most})
        with pytest.raises(HotrowError, match=f"{key}: found {most + 1}"):
            ServingSettings(format_version=1).changed(**{key: most + 1})
