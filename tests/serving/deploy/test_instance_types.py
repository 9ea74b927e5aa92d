"""The instance type that `hotrow deploy sagemaker` makes the default."""

import json

import botocore.session
import pytest

from hotrow.bundle.bundle import Bundle
from hotrow.serving.deploy.instance_types import _GPU_TYPES, instance_type_for, instance_type_with
from hotrow.serving.system.gpus import Gpu
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle


@pytest.mark.parametrize(
    ("name", "capability", "count", "expected"),
    [
        ("Tesla T4", "7.5", 1, "ml.g4dn.xlarge"),
        ("Tesla T4", "7.5", 5, None),
        ("NVIDIA A100-SXM4-40GB", "8.0", 1, "ml.p4d.24xlarge"),
        ("NVIDIA A10G", "8.6", 2, "ml.g5.12xlarge"),
        ("NVIDIA L40S", "8.9", 1, "ml.g6e.xlarge"),
        ("NVIDIA GeForce RTX 4090", "8.9", 1, "ml.g6.xlarge"),
        ("NVIDIA H100 80GB HBM3", "9.0", 1, "ml.p5.4xlarge"),
        ("NVIDIA H200", "9.0", 1, "ml.p5en.48xlarge"),
        ("Orin", "8.7", 1, None),
    ],
)
def test_it_has_enough_gpus_of_the_engines_kind(name, capability, count, expected):
    assert instance_type_with(Gpu(name=name, compute_capability=capability), count) == expected


def test_an_engine_decides_the_kind_of_gpu(bundle, fixtures):
    def chosen(runtime="auto", gpus=None):
        opened = Bundle.open(bundle, ["engine"])
        overrides = ServeOverrides(runtime, gpus)
        return instance_type_for(deploy_bundle(opened, overrides, Capabilities()))

    assert (chosen(), chosen(gpus=[0, 1])) == ("ml.g5.xlarge", "ml.g5.12xlarge")
    record = json.loads((fixtures / "engine_v2.json").read_text())  # It was built on an H100.
    (bundle / "model.plan").touch()
    (bundle / "engine.json").write_text(json.dumps(record))
    assert (chosen(), chosen("onnxruntime")) == ("ml.p5.4xlarge", "ml.c6i.xlarge")
    (bundle / "engine.json").write_text(json.dumps(record | {"gpu": None}))
    assert chosen() is None


def test_sagemaker_knows_every_type():
    service = botocore.session.get_session().get_service_model("sagemaker")
    names = {name for sizes in _GPU_TYPES.values() for name in sizes.values()}
    assert names <= set(service.shape_for("ProductionVariantInstanceType").enum)
