"""Tables at s3:// URLs, in a real S3 server (SeaweedFS) that checks each request's signature."""

import contextlib
import json
import os
import shutil
import socket
import subprocess

import pytest

from hotrow import HotrowError, write_table
from support.tables import as_stored, assert_same_bits, make_case
from support.waiting import eventually

fsspec = pytest.importorskip("fsspec")
s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed")
KEY, SECRET = "tester", "open-sesame"


def free_ports(names):
    with contextlib.ExitStack() as stack:
        held = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: listener.getsockname()[1] for name, listener in held.items()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer", "s3")
    ports = free_ports([f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")])
    command = [
        *("weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=users.json"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"),
        *("-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                eventually(is_listening)
                endpoint = f"http://127.0.0.1:{ports['s3.port']}"
                options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
                patch.setitem(fsspec.config.conf, "s3", options)
                remote = s3fs.S3FileSystem(skip_instance_cache=True)
                remote.mkdir("bucket")
                yield remote
            finally:
                process.kill()


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTROW_DOWNLOADS", str(tmp_path / "downloads"))
    return tmp_path / "downloads"


def upload(store, folder, name):
    with contextlib.suppress(FileNotFoundError):
        store.rm(f"bucket/{name}", recursive=True)
    for file in folder.iterdir():
        store.put_file(str(file), f"bucket/{name}/{file.name}")


@pytest.mark.parametrize("name", ["table", "a folder/été+1"])
def test_a_table_is_downloaded_again_only_when_it_changes(store, tmp_path, downloads, name):
    for seed in range(2):
        case = make_case(tmp_path, 5000, seed=seed, sparse_files=[f"s3://bucket/{name}"])
        upload(store, tmp_path / "table", name)
        assert_same_bits(case.open().lookup(case.keys), case.rows)
    (record,) = downloads.rglob(".downloaded")
    written = record.stat().st_mtime_ns
    case.open()
    assert record.stat().st_mtime_ns == written

    write_table(tmp_path / "table", case.keys, case.rows, storage="int8")
    upload(store, tmp_path / "table", name)
    assert_same_bits(case.open().lookup(case.keys), as_stored(case.rows, "int8"))


@pytest.mark.parametrize("url", ["s3://bucket/absent", "s3://absent/table"])
def test_a_missing_table_or_bucket_is_named(store, tmp_path, url):
    with pytest.raises(HotrowError, match=f"{url}: the table's file is missing"):
        make_case(tmp_path, sparse_files=[url]).open()


def test_a_wrong_secret_is_not_taken_for_a_missing_file(store, tmp_path, monkeypatch):
    case = make_case(tmp_path, sparse_files=["s3://bucket/private"])
    upload(store, tmp_path / "table", "private")
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "hunter2")
    with pytest.raises(HotrowError, match="s3://bucket/private: cannot download: Forbidden"):
        case.open()
