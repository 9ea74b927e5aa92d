"""The archive under a local Triton, and the endpoint script against a stand-in for AWS."""

import contextlib
import http.server
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import threading
import urllib.request

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import hotrow
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address, stop_group
from support.cli import hotrow as cli
from support.serving import answers, compile_preload, group_of
from support.tables import merge_json
from support.waiting import eventually


@pytest.fixture(scope="module")
def written(fixtures, tmp_path_factory):
    out = tmp_path_factory.mktemp("sagemaker")
    bundle = shutil.copytree(fixtures / "bundle_v1", tmp_path_factory.mktemp("b") / "bundle")
    merge_json(bundle / "hps.json", volatile_db={"password": "open-sesame"})
    shutil.copy(bundle / "hps.json", bundle / "hps.json.bak")
    cli("deploy", "sagemaker", bundle, "--runtime=onnxruntime", "--out", out)
    return out


@contextlib.contextmanager
def unpacked(written, scratch):
    """Started as the image's own script starts it, with nothing of this environment in reach."""
    triton, port = ensure_triton(), Address.unused().http_port
    model = scratch / "model"
    with tarfile.open(written / "model.tar.gz") as archive:
        archive.extractall(model, filter="data")
    triton.prepare_backends(scratch / "backends")
    variables = runpy.run_path(written / "endpoint.py")["VARIABLES"]
    environment = {
        name: text.replace("/opt/ml/model", str(model)) for name, text in variables.items()
    }
    environment["LD_PRELOAD"] += f":{compile_preload('loopback_only', scratch)}"
    environment["PATH"] = f"/usr/bin:/bin:{sys.base_prefix}/bin"
    environment["XDG_CACHE_HOME"] = str(scratch / "cache")
    environment["LD_LIBRARY_PATH"] = ":".join(map(str, triton.library_folders))
    command = [
        triton.program,
        *(
            "--allow-sagemaker=true",
            "--allow-http=false",
            "--allow-grpc=false",
            "--allow-metrics=false",
        ),
        *(
            "--model-control-mode=explicit",
            "--model-namespacing=true",
            f"--model-repository={model}",
        ),
        f"--load-model={variables['SAGEMAKER_TRITON_DEFAULT_MODEL_NAME']}",
        f"--backend-directory={scratch / 'backends' if triton.wheel_site else triton.backends}",
        f"--sagemaker-port={port}",
        variables["SAGEMAKER_TRITON_ADDITIONAL_ARGS"],
    ]
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        eventually(
            lambda: process.poll() is not None or answers(f"http://127.0.0.1:{port}/ping"),
            seconds=500,
        )
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}", model, process
    finally:
        stop_group(process, 0)


@pytest.fixture(scope="module")
def endpoint(written, tmp_path_factory):
    with unpacked(written, tmp_path_factory.mktemp("opt")) as running:
        yield running


def invoke(url, body):
    with urllib.request.urlopen(f"{url}/invocations", body) as reply:
        return reply.read()


def check_reply(reply, written, fixtures):
    tensors = json.loads((written / "request.json").read_text())["inputs"]
    inputs = {tensor["name"]: np.reshape(tensor["data"], tensor["shape"]) for tensor in tensors}
    expected = hotrow.load(fixtures / "bundle_v1", "onnxruntime").predict(inputs)["output_1"]
    np.testing.assert_allclose(json.loads(reply)["outputs"][0]["data"], expected.ravel(), atol=1e-6)


def test_the_unpacked_archive_answers_from_its_own_environment(endpoint, written, fixtures):
    url, model, process = endpoint
    check_reply(invoke(url, (written / "request.json").read_bytes()), written, fixtures)
    text = (model / "fixture" / "config.pbtxt").read_text()
    assert text_format.Parse(text, model_config_pb2.ModelConfig()).backend == "python"
    mapped = "".join((member / "maps").read_text() for member in group_of(process.pid)).split()
    libraries = [
        path for path in mapped if re.search(r"(onnxruntime|numpy|hps_plugin).*\.so", path)
    ]
    assert libraries
    assert [path for path in libraries if not path.startswith(str(model))] == []


@pytest.mark.slow
def test_the_torch_runtime_compiles_from_the_archive(fixtures, tmp_path, no_gpu):
    out = tmp_path / "out"
    cli("deploy", "sagemaker", fixtures / "bundle_v1", "--runtime=torch", "--out", out)
    with unpacked(out, tmp_path) as (url, _, process):
        check_reply(invoke(url, (out / "request.json").read_bytes()), out, fixtures)
        mapped = "".join((member / "maps").read_text() for member in group_of(process.pid))
    assert re.search(f"{re.escape(str(tmp_path))}/cache/.*/model.so", mapped)


def test_the_sources_of_the_torch_adapter_are_packed(endpoint):
    (backend,) = endpoint[1].glob("fixture/environment/lib/*/site-packages/hotrow/serving/backend")
    command = ["g++", "-MM", "-MG", f"-I{backend.parent}", backend / "torch_adapter.cpp"]
    assert str(backend / "executor" / "session.h") in subprocess.check_output(command, text=True)


def test_no_password_is_packed(endpoint):
    files = [path for path in (endpoint[1] / "fixture" / "bundle").rglob("*") if path.is_file()]
    assert "hps.json" in [path.name for path in files]
    assert [path for path in files if b"open-sesame" in path.read_bytes()] == []


class Aws(http.server.BaseHTTPRequestHandler):
    """boto3 checks each request against AWS's own description before it arrives here."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        action = self.headers.get("X-Amz-Target", self.path).removeprefix("SageMaker.")
        self.server.calls[action] = body
        status, reply = 200, b"" if self.command == "PUT" else b'{"EndpointStatus": "InService"}'
        if action.endswith("/invocations"):
            reply = invoke(self.server.triton, body)
        elif action == "DeleteEndpoint":
            status, reply = (
                400,
                b'{"__type": "ValidationException", "Message": "Could not find it"}',
            )
        self.send_response(status)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


def test_the_script_creates_invokes_and_deletes(endpoint, written, fixtures, tmp_path):
    (tmp_path / "endpoint.py").write_bytes((written / "endpoint.py").read_bytes())
    (tmp_path / "model.tar.gz").write_bytes(b"small enough for one request")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Aws) as aws:
        aws.calls, aws.triton = {}, endpoint[0]
        threading.Thread(target=aws.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "HOME": str(tmp_path),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{aws.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

        def script(*arguments):
            command = [sys.executable, tmp_path / "endpoint.py", *arguments]
            return subprocess.check_output(command, env=environment)

        try:
            script("create", "--image=i", "--role=arn:aws:iam::0:role/some-role", "--bucket=bucket")
            check_reply(script("invoke", written / "request.json"), written, fixtures)
            script("delete")
        finally:
            aws.shutdown()
    assert list(aws.calls) == [
        "/bucket/hotrow-fixture/model.tar.gz",
        *("CreateModel", "CreateEndpointConfig", "CreateEndpoint", "DescribeEndpoint"),
        "/endpoints/hotrow-fixture/invocations",
        *("DeleteEndpoint", "DeleteEndpointConfig", "DeleteModel"),
    ]
    container = json.loads(aws.calls["CreateModel"])["PrimaryContainer"]
    assert container["ModelDataUrl"] == "s3://bucket/hotrow-fixture/model.tar.gz"


@pytest.mark.slow
def test_a_text_ensemble_answers_from_its_archive(fixtures, tmp_path):
    bundle, out = fixtures / "text_v1", tmp_path / "out"
    cli("deploy", "sagemaker", bundle, "--runtime=onnxruntime", "--out", out)
    request = (out / "request.json").read_bytes()
    with unpacked(out, tmp_path) as (url, _, _):
        found = {out["name"]: out["data"] for out in json.loads(invoke(url, request))["outputs"]}
    texts = {"text": json.loads(request)["inputs"][0]["data"]}
    expected = hotrow.load(bundle, "onnxruntime").predict(texts)
    assert found["label"] == expected["label"].ravel().tolist()
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"][0], atol=1e-6)
