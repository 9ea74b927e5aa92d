"""What `hotrow deploy` writes for containers, checked by each format's own schema or tool."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dockerfile
import kubernetes_validate
import numpy as np
import promql_parser
import pytest
import yaml
from packaging.requirements import Requirement

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowWarning
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.pipelines.deploy import plan_container
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, save_model, to_bundle, weights
from support.serving import answers, port_flags, scrape
from support.tables import merge_json

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def mounted(fixtures, tmp_path_factory):
    folder = shutil.copytree(fixtures / "bundle_v1", tmp_path_factory.mktemp("b") / "a $bundle: 1")
    (folder / "serving.json").write_text(
        '{"format_version": 1, "name": "My_Model", "max_batch": 64}'
    )
    return folder


@pytest.fixture(scope="module")
def docker(mounted, tmp_path_factory):
    out = tmp_path_factory.mktemp("docker")
    cli("deploy", "docker", mounted, "--gpus=2,5", "--out", out)
    return out


def test_the_dockerfile_parses_and_its_context_holds_the_whole_source(docker):
    steps = dockerfile.parse_file(str(docker / "Dockerfile"))
    assert (steps[0].cmd, steps[0].value[0].split(":")[0]) == (
        "FROM",
        "nvcr.io/nvidia/tritonserver",
    )
    assert all((docker / step.value[0]).exists() for step in steps if step.cmd == "COPY")
    package = docker / "hotrow" / "src" / "hotrow"
    assert (package / "plugin").is_symlink()
    for source in (*(ROOT / "plugin").rglob("*.c[pu]*"), *(ROOT / "serving").rglob("*.c[pu]*")):
        assert source.suffix in (".so", ".pyc") or (package / source.relative_to(ROOT)).is_file()
    assert not list(docker.rglob("*.so"))


@pytest.mark.parametrize(
    ("cuda", "in_image", "on_pypi", "other"),
    [
        ("12.6.3.001", "10.6.0.26", "10.6.0.post2", "10.7.0"),
        ("12.6.3.004", "10.7.0.23", "10.7.0", "10.8.0.43"),
        ("13.0.0.044", "10.13.2.2", "10.13.2.6", "10.13.3.9"),
        ("13.0.1.012", "10.13.3.9-1+cuda13.0", "10.13.3.9.post1", "10.13.2.6"),
    ],
)
def test_the_bindings_of_the_images_tensorrt_are_on_pypi(docker, cuda, in_image, on_pypi, other):
    steps = dockerfile.parse_file(str(docker / "Dockerfile"))
    (pinned,) = (step.value[0] for step in steps if "TRT_VERSION" in step.original)
    image = {"CUDA_VERSION": cuda, "TRT_VERSION": in_image}
    expanded = subprocess.check_output(["sh", "-c", f"echo {pinned}"], env=image, text=True)
    requirement = Requirement(expanded.split()[-1])
    assert requirement.name == f"tensorrt-cu{cuda[:2]}-bindings"
    assert list(requirement.specifier.filter([on_pypi, other])) == [on_pypi]


def test_an_image_without_nvidias_security_fixes_gets_a_warning(mounted):
    with pytest.warns(HotrowWarning, match="25.09 has known vulnerabilities"):
        plan_container(mounted, None, "nvcr.io/nvidia/tritonserver:25.09-py3", None, False)


def test_the_image_can_compile_and_compose_keeps_what_it_compiled(docker):
    steps = dockerfile.parse_file(str(docker / "Dockerfile"))
    (packages,) = (step.value[0] for step in steps if "apt-get install" in step.original)
    assert "g++" in packages.split()
    assert any("source[stores,torch]" in step.original for step in steps)
    (cache,) = (step.value[1] for step in steps if step.value[0] == "XDG_CACHE_HOME")
    assert [step.value for step in steps if step.cmd == "VOLUME"] == [(cache,)]
    compose = yaml.safe_load((docker / "compose.yaml").read_text())
    mounts = {mount["target"]: mount for mount in compose["services"]["hotrow"]["volumes"]}
    assert mounts[cache]["source"] in compose["volumes"]


def test_compose_has_the_gpus_memory_and_ports(docker):
    (service,) = yaml.safe_load((docker / "compose.yaml").read_text())["services"].values()
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["2", "5"]
    assert (service["command"], service["ulimits"]) == (["--gpus=0,1"], {"memlock": -1})
    assert [port.rpartition(":")[2] for port in service["ports"]] == ["8000", "8001", "8002"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_itself_accepts_the_file(docker, mounted):
    resolved = subprocess.check_output(["docker-compose", "config"], cwd=docker)
    volume, _ = yaml.safe_load(resolved)["services"]["hotrow"]["volumes"]
    assert volume["source"].replace("$$", "$") == str(mounted)


@contextlib.contextmanager
def entered(docker, bundle, scratch):
    """Runs the entry point, and yields a client of the server that it starts."""
    ensure_triton()
    address, path = Address.unused(), f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        [docker / "entrypoint.sh", *port_flags(address), "--host=127.0.0.1"],
        env=os.environ | {"BUNDLE": str(bundle), "TMPDIR": str(scratch), "PATH": path},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert any(line.startswith(b"ready: ") for line in process.stdout)
            with hotrow.Client(address.url) as client:
                yield client
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_entrypoint_builds_an_engine_and_serves_without_touching_the_bundle(
    docker, mounted, tmp_path, no_gpu
):
    pytest.importorskip("tensorrt_rtx_bindings")
    before, inputs = sorted(mounted.iterdir()), draw_inputs(Bundle.open(mounted))
    with entered(docker, mounted, tmp_path) as client:
        assert client.model == "My_Model"
        assert_close(client.predict(inputs), hotrow.load(mounted, "onnxruntime").predict(inputs))
    (record,) = tmp_path.glob("*/engine.json")
    assert json.loads(record.read_text())["max_batch"] == 64
    assert sorted(mounted.iterdir()) == before


def test_the_entrypoint_serves_a_bundle_that_tensorrt_refuses(docker, tmp_path, no_gpu):
    table, keys = weights(50, 2), np.arange(50).reshape(25, 2)
    text = "(int64[N, 2] k) => (float[N] y) { rows = Gather(t, k) y = Det(rows) }"
    bundle = to_bundle(save_model(tmp_path, text, t=table))[0]
    with entered(docker, bundle, tmp_path) as client:
        assert_close(client.predict({"k": keys}), {"y": np.linalg.det(table[keys])})
    assert not list(tmp_path.glob("*/engine.json"))


def check_query(query, server):
    promql_parser.parse(query)
    published = {sample.name.removesuffix("_total") for sample in scrape(server.address)}
    assert set(re.findall(r"\bnv_\w+", query)) <= published


def test_kubernetes_manifests_fit_the_schemas_and_each_other(mounted, server, tmp_path):
    cli("deploy", "kubernetes", mounted, "--gpus=0,1,2,3", "--queue-ms=1.5", "--out", tmp_path)
    objects = list(yaml.safe_load_all((tmp_path / "kubernetes.yaml").read_text()))
    for each in objects:
        kubernetes_validate.validate(each, "1.32", strict=True)
    deployment, service, autoscaler = objects
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert list(mounts) == [volume["name"] for volume in pod["spec"]["volumes"]]
    assert f"XDG_CACHE_HOME={mounts['cache']}\n" in (tmp_path / "Dockerfile").read_text()
    probes = [container[f"{kind}Probe"] for kind in ("readiness", "liveness")]
    urls = [f"http://{server.address.url}{probe['httpGet']['path']}" for probe in probes]
    assert list(map(answers, urls)) == [True, True]
    server.triton.mark_ready("m", False)
    try:
        assert list(map(answers, urls)) == [False, True]
    finally:
        server.triton.mark_ready("m", True)
    assert service["spec"]["selector"] == pod["metadata"]["labels"] == {"app": "hotrow-my-model"}
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    wanted = autoscaler["spec"]["metrics"][0]["pods"]
    (rule,) = yaml.safe_load((tmp_path / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert (wanted["metric"]["name"], wanted["target"]["averageValue"]) == (
        rule["name"]["as"],
        "1500",
    )
    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    check_query(query.replace("<<.LabelMatchers>>", 'pod="a"'), server)


def test_pods_with_their_own_volumes_are_a_stateful_set(bundle, tmp_path):
    merge_json(bundle / "hps.json", update_source={"type": "kafka", "brokers": "127.0.0.1:1"})
    out = tmp_path / "out"
    cli("deploy", "kubernetes", bundle, "--own-volumes", "--trust-stores", "--out", out)
    objects = list(yaml.safe_load_all((out / "kubernetes.yaml").read_text()))
    for each in objects:
        kubernetes_validate.validate(each, "1.32", strict=True)
    workload, _, autoscaler = objects
    assert workload["kind"] == autoscaler["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"
    pod, claims = workload["spec"]["template"]["spec"], workload["spec"]["volumeClaimTemplates"]
    volumes = [each["name"] for each in (*pod["volumes"], *(c["metadata"] for c in claims))]
    assert [mount["name"] for mount in pod["containers"][0]["volumeMounts"]] == volumes
    assert (out / "grafana-dashboard.json").exists() and (out / "prometheus-alerts.yaml").exists()


@pytest.mark.parametrize("platform", ["docker", "kubernetes"])
def test_a_password_reaches_the_container_only_through_its_environment(platform, bundle, tmp_path):
    redis = {"type": "redis_cluster", "address": "127.0.0.1:1", "password": "open-sesame"}
    merge_json(bundle / "hps.json", volatile_db=redis)
    printed = cli("deploy", platform, bundle, "--trust-stores", "--out", tmp_path / "out")
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if b"open-sesame" in path.read_bytes()] == []
    assert "open-sesame" not in printed
    name = "compose.yaml" if platform == "docker" else "kubernetes.yaml"
    assert "HOTROW_REDIS_PASSWORD" in (tmp_path / "out" / name).read_text()


def test_only_a_folder_of_its_own_is_replaced(docker, mounted, tmp_path):
    cli("deploy", "docker", mounted, "--gpus=2,5", "--out", docker)
    (tmp_path / "Dockerfile").write_text("FROM mine")
    assert "will not replace" in hotrow_error("deploy", "docker", mounted, "--out", tmp_path)
    assert (tmp_path / "Dockerfile").read_text() == "FROM mine"
