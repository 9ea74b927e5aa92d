"""Repositories, as far as they can be checked without TensorRT or several GPUs."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.integrity import sha256_of
from hotrow.client.served import ServedModel
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.layout import Repository
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.triton.server.process import Address, stop_group
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, save_model, to_bundle, weights
from support.serving import IN_ROCKSDB, answers, port_flags, serve_command
from support.tables import merge_json, segments
from support.waiting import eventually


def read_model(repository, name="fixture", version=1):
    """Triton's configuration, parsed by Triton's protobuf, and the lookup's."""
    text = (repository / "models" / name / "config.pbtxt").read_text()
    hps = json.loads((repository / "views" / name / str(version) / "hps.json").read_text())
    return text_format.Parse(text, model_config_pb2.ModelConfig()), hps["models"][0]


@pytest.fixture
def plan(bundle, fixtures, tmp_path):
    folder = shutil.move(bundle, tmp_path / 'a "quoted" \\ földer')
    (folder / "model.plan").touch()

    def written(flavour, overrides):
        record = json.loads((fixtures / "engine_v1.json").read_text()) | {"flavour": flavour}
        (folder / "engine.json").write_text(json.dumps(record))
        deployment = deploy_bundle(Bundle.open(folder, ["engine"]), overrides, Capabilities())
        repository = Repository.create(tmp_path / "repository")
        repository.add(deployment, 1)
        return *read_model(repository.root), repository.models / "fixture" / "1", folder

    return written


def test_a_tensorrt_engine_goes_to_tritons_own_backend(plan, tmp_path):
    config, hps, version, _ = plan(
        "tensorrt", ServeOverrides(gpus=[3, 1], settings={"instances": 2})
    )
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 512)
    assert (version / "model.plan").is_file()
    assert list(config.instance_group[0].gpus) == hps["deployed_device_list"] == [3, 1]
    assert (config.instance_group[0].count, hps["processes_per_gpu"]) == (2, 1)
    assert config.HasField("dynamic_batching")
    assert [sample.batch_size for sample in config.model_warmup] == [512]
    assert set(config.model_warmup[0].inputs) == {tensor.name for tensor in config.input}
    assert (
        Bundle.open(tmp_path / "repository" / "bundles" / "fixture", ["links"]).manifest.model
        == "fixture"
    )


def test_an_rtx_engine_never_does(plan):
    config, _, version, folder = plan("tensorrt-rtx", ServeOverrides())
    assert config.backend == "python"
    assert (version / "model.py").is_file()
    assert config.parameters["runtime"].string_value == "torch"
    assert config.parameters["bundle"].string_value == str(folder)


def test_gpus_that_cannot_be_used_are_an_error(plan):
    with pytest.raises(hotrow.HotrowError, match="ask for a GPU, but the onnxruntime runtime"):
        plan("tensorrt", ServeOverrides("onnxruntime", [0]))


def test_flags_override_serving_json_and_reach_both_configurations(bundle, fixtures, tmp_path):
    shutil.copy(fixtures / "serving_v1.json", bundle / "serving.json")
    flags = ("--gpus=0,1,2,3", "--instances=4", "--write-only", f"--repository={tmp_path / 'r'}")
    assert "LD_PRELOAD=" in cli("serve", bundle, *flags)
    config, hps = read_model(tmp_path / "r", "ranker", 7)
    (group,) = config.instance_group
    assert list(group.gpus) == hps["deployed_device_list"] == [0, 1, 2, 3]
    assert group.count == hps["processes_per_gpu"] == 4
    assert config.max_batch_size == hps["max_batch_size"] == 256
    assert list(config.version_policy.specific.versions) == [7]
    batching = config.dynamic_batching
    assert list(batching.preferred_batch_size) == [64, 128]
    assert batching.max_queue_delay_microseconds == 200
    assert config.parameters["max_queue"].string_value == "500"
    assert (config.parameters["precision"].string_value, hps["gpucacheper"]) == ("fp16", 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"instances": 0}, "serving.json: instances: found 0"),
        ({"instance": 2}, "serving.json: instance: found 2"),
        ({"format_version": 2}, "upgrade hotrow"),
        ({"max_batch": 8, "preferred_batch_sizes": [16]}, "up to the batch limit of 8"),
    ],
)
def test_bad_settings_are_named(bundle, settings, message):
    (bundle / "serving.json").write_text(json.dumps({"format_version": 1} | settings))
    with pytest.raises(hotrow.HotrowError, match=message):
        deploy_bundle(Bundle.open(bundle), ServeOverrides(), Capabilities())


def test_changed_settings_keep_only_what_was_given():
    settings = ServingSettings(format_version=1, instances=2).changed(max_queue=9, instances=None)
    expected = {"format_version": 1, "instances": 2, "max_queue": 9}
    assert settings.model_dump(exclude_unset=True) == expected


def test_write_only_spares_a_folder_that_it_did_not_write(bundle, tmp_path):
    (tmp_path / "r" / "models").mkdir(parents=True)
    assert "will not replace" in hotrow_error(
        "serve", bundle, "--write-only", "--repository", tmp_path / "r"
    )


def test_a_path_that_triton_cannot_use_is_refused(bundle, tmp_path):
    message = hotrow_error("serve", bundle, "--write-only", "--repository", tmp_path / "a b")
    assert "expected a path that a shell takes without quotes" in message


@pytest.mark.parametrize("is_tiered", [False, True], ids=["in memory", "tiered"])
def test_the_printed_line_serves_instances_from_one_host_copy(bundle, tmp_path, is_tiered):
    ensure_triton()
    expected = hotrow.load(bundle, "onnxruntime").predict(draw_inputs(Bundle.open(bundle)))
    if is_tiered:
        merge_json(bundle / "hps.json", **IN_ROCKSDB)
    address, inputs = Address.unused(), draw_inputs(Bundle.open(bundle))
    flags = (
        "--instances=2",
        "--runtime=onnxruntime",
        "--trust-stores",
        "--repository",
        tmp_path / "r",
    )
    printed = cli("serve", bundle, "--write-only", *flags, *port_flags(address))
    assert printed.startswith("LD_PRELOAD=")
    line = printed.splitlines()[0]
    process = subprocess.Popen(["sh", "-c", f"exec env {line}"], start_new_session=True)
    try:
        eventually(lambda: answers(f"http://{address.url}/v2/health/ready"))
        with hotrow.Client(address.url) as client:
            assert_close(client.predict(inputs), expected)
        assert len(segments(process.pid)) == len(Bundle.open(bundle).manifest.tables)
    finally:
        stop_group(process, 10)
    assert process.returncode == 0


def with_a_plan(tmp_path, text, **constants):
    """A bundle with an empty plan, which is enough for writing a repository."""
    folder = to_bundle(save_model(tmp_path, text, t=weights(9, 4), **constants), min_rows=1)[0]
    (folder / "model.plan").touch()
    EngineRecord(
        format_version=2,
        bundle_id=Bundle.open(folder).manifest.id,
        flavour="tensorrt",
        version="10.16",
        max_batch=64,
        checksum=sha256_of(folder / "model.plan"),
    ).write(folder / "engine.json")
    return Bundle.open(folder, ["engine"])


def test_the_client_learns_an_engines_limit_where_triton_sees_no_batch(tmp_path):
    bundle = with_a_plan(tmp_path, "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }")
    Repository.create(tmp_path / "r").add(
        deploy_bundle(bundle, ServeOverrides(), Capabilities()), 1
    )
    config = json_format.MessageToDict(
        read_model(tmp_path / "r", "m")[0], preserving_proto_field_name=True
    )
    connection = SimpleNamespace(
        metadata=lambda _: {"versions": ["1"], "inputs": [], "outputs": []},
        config=lambda *_: config,
        endpoint=SimpleNamespace(url=""),
    )
    served = ServedModel(connection, "m")
    assert (served.is_batched, served.max_batch) == (False, 64)


def test_an_engine_is_served_under_one_name_only(tmp_path):
    bundle = with_a_plan(tmp_path, "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }")
    one, other = (
        deploy_bundle(bundle, ServeOverrides(settings={"name": n}), Capabilities()) for n in "ab"
    )
    one.check_beside([one])
    with pytest.raises(HotrowError, match="b: the same bundle is already served as a"):
        other.check_beside([one])


def test_scalars_travel_with_one_axis_and_never_through_a_plan(tmp_path):
    text = """(int64[N] k, float scale) => (float[N, 4] y, float twice) {
        rows = Gather(t, k) y = Mul(rows, scale) twice = Add(scale, scale) }"""
    bundle = with_a_plan(tmp_path, text)
    assert "takes no scalars" in deploy_bundle(bundle, ServeOverrides(), Capabilities()).explain()
    with (
        serve_command(tmp_path, bundle.folder) as (_, address),
        hotrow.Client(address.url) as client,
    ):
        found = client.predict({"k": [3, 1], "scale": [0.5]})
    assert_close(found, {"y": weights(9, 4)[[3, 1]] / 2, "twice": np.float32([1])})
