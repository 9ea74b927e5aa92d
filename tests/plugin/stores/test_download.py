"""s3:// and gs:// tables, through the real file systems against an object store on the loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

from hotrow import HotrowError, write_table
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables
from support.cli import hotrow
from support.stores import table_config
from support.tables import as_stored, assert_same_bits, make_case

fsspec = pytest.importorskip("fsspec")


class Objects(BaseHTTPRequestHandler):
    """The little of S3's and Google Cloud Storage's interfaces that reading a file takes."""

    def do_GET(self):
        url = urlparse(self.path)
        name = unquote(re.sub(r"^(/download)?(/storage/v1/b)?/bucket/?(o/)?", "", url.path))
        path = self.server.folder / name
        if name.startswith("signed/"):
            return self.reply(302, b"", Location="/bucket/refused?Signature=hunter2")
        if name == "refused":
            return self.reply(403, b"")
        self.server.before_request(name)
        if not path.is_file():
            is_listing = "list-type" in url.query
            return self.reply(200, b"<ListBucketResult/>") if is_listing else self.reply(404, b"{}")
        data = path.read_bytes()
        tag = hashlib.md5(data).hexdigest()
        if url.path.startswith("/storage"):
            about = {"bucket": "bucket", "name": name, "size": str(len(data)), "etag": tag}
            return self.reply(200, json.dumps(about | {"kind": "storage#object"}).encode())
        self.server.reads += self.command == "GET"
        first, last = re.findall(r"\d+", self.headers.get("Range", f"0-{len(data)}"))
        return self.reply(200, data[int(first) : int(last) + 1], **{self.server.stamp: f'"{tag}"'})

    do_HEAD = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def objects(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Objects) as server:
        server.folder, server.reads = tmp_path, 0
        server.stamp, server.before_request = "ETag", lambda name: None
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # With these, neither library looks for credentials, or for any other host.
        options = {
            "s3": {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"},
            "gs": {"endpoint_url": endpoint, "token": "anon", "project": "dummy"},
        }
        for scheme, settings in options.items():
            monkeypatch.setitem(fsspec.config.conf, scheme, settings)
            monkeypatch.setenv(f"FSSPEC_{scheme.upper()}", json.dumps(settings))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        monkeypatch.setenv("HOTROW_DOWNLOADS", str(tmp_path / "downloads"))
        yield server
        server.shutdown()


@pytest.mark.parametrize(("scheme", "library"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_table_is_downloaded_once_and_again_when_it_changes(tmp_path, objects, scheme, library):
    pytest.importorskip(library)
    url = {"sparse_files": [f"{scheme}://bucket/table"]}
    case = make_case(tmp_path, **url)
    assert "to be downloaded from" in hotrow("config", "check", case.config)
    with pytest.raises(HotrowError, match=r"has not been downloaded.*hotrow config fetch"):
        _native.HostTable.open(table_config(case), None)
    assert objects.reads == 0

    assert_same_bits(case.open().lookup(case.keys), case.rows)
    reads = objects.reads
    assert f"downloads/{scheme}/bucket/table" in hotrow("config", "fetch", case.config)
    assert objects.reads == reads > 0
    case = make_case(tmp_path, seed=1, **url)
    assert_same_bits(case.open().lookup(case.keys), case.rows)
    (tmp_path / "table" / "key").unlink()
    with pytest.raises(HotrowError, match=f"{scheme}://bucket/table: the table's file is missing"):
        case.open()


def download(folder, objects, name="table", **settings):
    """Returns the case, and the keys that have been downloaded."""
    url = f"http://127.0.0.1:{objects.server_port}/bucket/{name}"
    config = table_config(case := make_case(folder, sparse_files=[url], **settings))
    download_tables([config])
    return case, np.fromfile(f"{config.folder}/key", "<i8")


def test_a_narrow_table_replaces_a_wide_one(tmp_path, objects):
    case, _ = download(tmp_path, objects)
    write_table(tmp_path / "table", case.keys, case.rows, storage="int8")
    assert_same_bits(case.open().lookup(case.keys), as_stored(case.rows, "int8"))


def test_a_table_that_changes_as_it_downloads_is_not_kept(tmp_path, objects):
    def upload_after_the_keys(name):
        if name.endswith("emb_vector") and objects.reads == 1:
            (tmp_path / "table" / "key").write_bytes(bytes(8000))

    objects.before_request = upload_after_the_keys
    with pytest.raises(HotrowError, match="its files changed during the download"):
        download(tmp_path, objects)
    assert not list((tmp_path / "downloads").rglob("key"))


@pytest.mark.parametrize("header", ["Last-Modified", "X-Nothing"])
def test_a_web_server_without_etags(tmp_path, objects, header):
    objects.stamp = header
    for seed in range(2):
        case, keys = download(tmp_path, objects, seed=seed)
        assert_same_bits(keys, case.keys)
    (key_file,) = (tmp_path / "downloads").rglob("key")
    inode = key_file.stat().st_ino
    download(tmp_path, objects, seed=1)
    assert key_file.stat().st_ino == inode


def test_a_refusal_names_its_status_and_no_signature(tmp_path, objects):
    with pytest.raises(HotrowError, match=r"403.*/refused\?\.\.\.") as caught:
        download(tmp_path, objects, "signed")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("rest", ["u:hunter2@{}/t", "u:hunter/2@{}/t", "{}/t?token=hunter2"])
def test_a_url_with_a_secret_is_refused_unquoted(tmp_path, objects, rest):
    url = "http://" + rest.format(f"127.0.0.1:{objects.server_port}")
    with pytest.raises(HotrowError, match="password or a query") as caught:
        make_case(tmp_path, sparse_files=[url]).open()
    assert "hunter" not in str(caught.value)
    assert not (tmp_path / "downloads").exists()
