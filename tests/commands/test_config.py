"""`hotrow config`, and what is said of a configuration's keys."""

import json
import re
import subprocess
import sys
import warnings
from importlib import resources

import jsonschema
import pytest

from hotrow.hps_config.config import HpsConfig, read_config, redis_password
from support.cli import hotrow, hotrow_error
from support.tables import make_case, model_entry, write_config
from support.updates import Mirror

SCHEMA = json.loads(resources.files("hotrow.hps_config").joinpath("hps.schema.json").read_text())


def key_warnings(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        read_config(path)
        read_config(path)
    return [str(warning.message).removeprefix(f"{path}: ") for warning in caught]


def test_an_unknown_key_is_a_warning_with_a_suggestion(tmp_path):
    entry = model_entry("t", 4, gpucachper=0.1, colour="red", supportlonglong=True)
    top = {"peristent_db": {}, "volatile_db": {"adress": "x"}, "$schema": "hps.schema.json"}
    assert key_warnings(write_config(tmp_path / "c.json", entry, **top)) == [
        "peristent_db is unknown, and ignored; did you mean persistent_db?",
        "models[0].gpucachper is unknown, and ignored; did you mean gpucacheper?",
        "models[0].colour is unknown, and ignored",
        "models[0].supportlonglong is unknown, and ignored; it belongs in the top level",
        "volatile_db.adress is unknown, and ignored; did you mean address?",
    ]


def test_a_key_without_effect_is_reported_once_with_its_reason(tmp_path, fixtures):
    idle = {"thread_pool_size": 4, "num_of_worker_buffer_in_pool": 2, "hit_rate_threshold": 0.5}
    models = [model_entry("t", 4, model=name, **idle) for name in "ab"]
    assert key_warnings(write_config(tmp_path / "c.json", *models)) == [
        "hit_rate_threshold has no effect: lookups are exact at any hit rate",
        "num_of_worker_buffer_in_pool, thread_pool_size have no effect: "
        "lookups need no pool of workspaces or threads",
    ]
    assert HpsConfig.read(fixtures / "bundle_v1" / "hps.json").key_warnings() == []


def test_the_shipped_schema_is_current_and_catches_mistakes(tmp_path):
    assert json.loads(hotrow("config", "schema")) == SCHEMA
    config = {"supportlonglong": True, "models": [model_entry("t", 4)]}
    jsonschema.validate(config | {"volatile_db": {"type": "redis"}}, SCHEMA)
    with pytest.raises(jsonschema.ValidationError, match="reddis"):
        jsonschema.validate(config | {"volatile_db": {"type": "reddis"}}, SCHEMA)


def test_hps_samples_have_no_unknown_key_and_fit_the_schema(real_data):
    folder = real_data / "hps-configs"
    assert "line 20" in hotrow_error("config", "check", "--no-tables", folder / "light.json")
    assert "is valid" in hotrow("config", "check", "--no-tables", folder / "backend_old_tiers.json")
    for path in set(folder.glob("*.json")) - {folder / "light.json"}:
        assert not any("unknown" in message for message in HpsConfig.read(path).key_warnings())
        jsonschema.validate(json.loads(path.read_text()), SCHEMA)


def test_a_located_config_means_the_same_from_elsewhere(tmp_path):
    stores = {
        "volatile_db": {"type": "redis", "enable_tls": True, "password": "p"},
        "persistent_db": {"type": "rocks", "path": "db"},
    }
    models = [model_entry("t", 4), model_entry("gs://b/t", 4, model="n")]
    path = write_config(tmp_path / "c.json", *models, **stores)
    HpsConfig.read(path).located(path).write(tmp_path / "other" / "c.json")
    moved = HpsConfig.read(tmp_path / "other" / "c.json")
    assert [model.sparse_files for model in moved.models] == [[f"{tmp_path}/t"], ["gs://b/t"]]
    assert moved.persistent_db.path == f"{tmp_path}/db"
    assert redis_password(moved.volatile_db) == "p"
    assert moved.volatile_db.tls_client_key == f"{tmp_path}/client_key.pem"


def test_the_plan_is_the_host_memory_that_a_load_takes(tmp_path):
    case = make_case(tmp_path, 300_000, 64, "fp16", deployed_device_list=[0, 1])
    Mirror(case).update(range(10, 50_000))
    printed = hotrow("config", "plan", case.config)
    assert "349,990 rows" in printed
    assert "GPU 1 in all" in printed
    script = (
        "import sys; from hotrow.plugin.lookup.table import Table;"
        "t = Table.open(sys.argv[1], 'm', 0);"
        "print(open('/proc/self/status').read().split('RssShmem:')[1].split()[0])"
    )
    taken = 1024 * int(subprocess.check_output([sys.executable, "-c", script, case.config]))
    planned = int(re.search(r"host in all: ([\d,]+)", printed)[1].replace(",", ""))
    assert taken == pytest.approx(planned, rel=0.01)
    assert "1,000,000,000 rows" in hotrow("config", "plan", case.config, "--rows", 10**9)
