"""A configuration's password stays out of its errors and reprs, wherever it was put."""

import json
import traceback

import pytest

from hotrow import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.hps_config.stores import split_addresses
from support.tables import model_entry

SECRET = "20240229"
LOGIN = {"password": SECRET}


def parse(**top):
    document = {"supportlonglong": True, "models": [model_entry("t", 4)]} | top
    return HpsConfig.parse(json.dumps(document), "hps.json")


@pytest.mark.parametrize(
    ("section", "value", "cause"),
    [
        ("volatile_db", {"password": int(SECRET)}, "password: found no string"),
        ("volatile_db", {"password": [SECRET]}, "password: found no string"),
        ("volatile_db", [LOGIN], "volatile_db: found a list of 1, expected an object"),
        ("volatile_db", json.dumps(LOGIN), "volatile_db: found a string, expected an object"),
        ("volatile_db", {"address": f"redis://:{SECRET}@r:1"}, "address: found a login"),
        ("volatile_db", {"address": [f"redis://:{SECRET}@r:1"]}, "address: found a login"),
        ("volatile_db", {"address": f"r:1,password={SECRET}"}, "address: found a login"),
        ("volatile_db", LOGIN | {"address": "rediss://r:1"}, "expected enable_tls"),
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
    shown = f"{config} {config!r} {config.volatile_db} {config.remarks()}"
    assert "127.0.0.1:7000" in shown and "did you mean password?" in shown
    assert SECRET not in shown


def test_only_its_owner_can_read_a_copy_that_holds_it(tmp_path):
    (tmp_path / "usual").touch()
    parse().write(tmp_path / "hps.json")
    assert (tmp_path / "hps.json").stat().st_mode == (tmp_path / "usual").stat().st_mode
    parse(volatile_db=LOGIN).write(tmp_path / "hps.json")
    assert (tmp_path / "hps.json").stat().st_mode & 0o777 == 0o600
    assert HpsConfig.read(tmp_path / "hps.json").volatile_db.password == SECRET


def test_an_address_is_only_hosts_and_ports():
    found = split_addresses("redis://a.b.:1/, [::1]:2;c_d")
    assert found == [("a.b.", 1), ("::1", 2), ("c_d", 6379)]
    for address in ("a..b", "a" * 64, "a:1/0", "a:b", "a:65536", ""):
        with pytest.raises(ValueError, match="expected host:port"):
            split_addresses(address)
