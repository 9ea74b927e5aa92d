"""A password stays out of errors, reprs and copies of the configuration, wherever it was put."""

import json
import traceback

import pytest

from hotrow import HotrowError
from hotrow.hps_config.config import PASSWORD_VARIABLE, HpsConfig, redis_password
from hotrow.hps_config.stores import split_addresses
from support.tables import model_entry, write_config

SECRET = "20240229"
LOGIN = {"password": SECRET}


def parse(**top):
    document = {"supportlonglong": True, "models": [model_entry("t", 4)]} | top
    return HpsConfig.parse(json.dumps(document), "hps.json")


@pytest.mark.parametrize(
    ("section", "value", "cause"),
    [
        ("volatile_db", {"password": int(SECRET)}, "password: it must be a string"),
        ("volatile_db", {"password": [SECRET]}, "password: it must be a string"),
        ("volatile_db", [LOGIN], "volatile_db: found a list of 1, expected an object"),
        ("volatile_db", json.dumps(LOGIN), "volatile_db: found a string, expected an object"),
        ("volatile_db", {"address": f"redis://:{SECRET}@r:1"}, "address: found a login"),
        ("volatile_db", {"address": [f"redis://:{SECRET}@r:1"]}, "address: found a login"),
        ("volatile_db", {"address": f"r:1,password={SECRET}"}, "address: found a login"),
        ("volatile_db", LOGIN | {"address": "rediss://r:1"}, "enable_tls must be true"),
        ("update_source", {"brokers": f"SASL_SSL://u:{SECRET}@k:1"}, "brokers: found a login"),
    ],
)
def test_an_error_does_not_quote_it(section, value, cause):
    with pytest.raises(HotrowError, match=cause) as caught:
        parse(**{section: value})
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(ValueError, match=section) as caught:
        HpsConfig.model_validate({section: value})
    assert SECRET not in str(caught.value)


def test_no_repr_or_remark_shows_it():
    config = parse(
        volatile_db=LOGIN | {"pasword": SECRET}, update_source={"sasl.password": SECRET}, **LOGIN
    )
    shown = f"{config} {config!r} {config.volatile_db} {config.key_warnings()}"
    assert "127.0.0.1:7000" in shown and "did you mean password?" in shown
    assert SECRET not in shown


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    sections = {
        "volatile_db": LOGIN | {"pasword": SECRET},
        "update_source": {"sasl.password": SECRET},
    }
    return write_config(tmp_path / "hps.json", model_entry("t", 4, **LOGIN), **sections, **LOGIN)


def password_of(path):
    return redis_password(HpsConfig.read(path).located(path).volatile_db)


def test_a_copy_refers_to_the_file_that_has_the_password(original, tmp_path):
    bundle, view = tmp_path / "bundle" / "hps.json", tmp_path / "view" / "hps.json"
    HpsConfig.model_validate(HpsConfig.read(original).model_dump(exclude_unset=True)).write(bundle)
    HpsConfig.read(bundle).located(bundle).write(view)
    for copy in (bundle, view):
        assert SECRET not in copy.read_text()
        assert password_of(copy) == SECRET


def test_a_copy_on_another_machine_takes_the_password_from_the_environment(
    original, tmp_path, monkeypatch
):
    HpsConfig.read(original).write(tmp_path / "copy.json")
    original.unlink()
    with pytest.raises(HotrowError, match=f"cannot open.*set {PASSWORD_VARIABLE}"):
        password_of(tmp_path / "copy.json")
    monkeypatch.setenv(PASSWORD_VARIABLE, "other")
    assert password_of(tmp_path / "copy.json") == "other"


def test_a_password_is_not_lent_to_another_address(original, tmp_path):
    section = {"address": "127.0.0.1:1", "password_from": original.name}
    path = write_config(tmp_path / "other.json", model_entry("t", 4), volatile_db=section)
    with pytest.raises(HotrowError, match="has another address"):
        password_of(path)


def test_rewriting_the_original_keeps_its_password_private(original):
    HpsConfig.read(original).write(original)
    assert original.stat().st_mode & 0o777 == 0o600
    assert password_of(original) == SECRET


def test_an_address_is_only_hosts_and_ports():
    found = split_addresses("redis://a.b.:1/, [::1]:2;c_d")
    assert found == [("a.b.", 1), ("::1", 2), ("c_d", 6379)]
    for address in ("a..b", "a" * 64, "a:1/0", "a:b", "a:65536", ""):
        with pytest.raises(ValueError, match="expected host:port"):
            split_addresses(address)
