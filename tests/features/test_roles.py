from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from hotrow import HotrowError
from hotrow.features.encoding.encoder import KEY_INPUT
from hotrow.features.encoding.guess import guess_role
from hotrow.features.encoding.keys import keys_of
from hotrow.features.encoding.roles import SchemaOverrides, assign_roles, keep_roles
from hotrow.features.readers.log import Log
from support.logs import read_whole, shop_log, write_csv

RANDOM = np.random.default_rng(0)
LOG = shop_log(200) | {"user_id": [f"u{n % 9}" for n in range(200)]}


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("x", RANDOM.normal(size=500), "number"),
        ("x", RANDOM.geometric(0.08, 3000), "number"),
        ("x", RANDOM.integers(10**6, size=500), "number"),
        ("x", [*RANDOM.normal(size=500), "oops"], "number"),
        ("age", RANDOM.integers(18, 70, 500), "number"),
        ("x", RANDOM.choice([35, 39, 1722, 100084], 500), "id"),
        ("x", RANDOM.permutation(5000)[RANDOM.zipf(1.5, 3000) % 5000], "id"),
        ("userId", RANDOM.geometric(0.08, 3000), "id"),
        ("item_id", RANDOM.integers(50, size=500) * 1.0, "id"),
        ("x", [f"{n:05}" for n in RANDOM.integers(300, size=500)], "id"),
        ("x", RANDOM.choice(["New York", "San Jose", "Oslo"], 500), "id"),
        ("x", RANDOM.choice(["a|b", "c", "b|d"], 500), "bag"),
        ("x", RANDOM.choice(["[1, 2]", "[]"], 500), "bag"),
        ("x", [f"{n} {n * 7 + 1000}" for n in range(500)], "bag"),
        ("x", RANDOM.choice(["War Drama", "Drama", "War", "Drama War"], 500), "bag"),
        ("x", range(500), "ignore"),
        ("id", [10**19 + n**3 for n in range(500)], "ignore"),
        ("x", ["2024-03-01 10:00"] * 9, "ignore"),
        ("createdAt", 1_700_000_000 + RANDOM.integers(99, size=500), "ignore"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_guesses(name, cells, role):
    assert guess_role(name, Counter(map(str, cells)), None).role == role


def roles_of(path, toml='label = "bought"', **how):
    (choices := path.with_suffix(".toml")).write_text(toml, encoding="utf-8-sig")
    log = Log.open(path, **how)
    encoding = assign_roles(log, SchemaOverrides.read_toml(choices)).encoding
    return encoding, *read_whole(log, encoding)


def test_text_and_parquet_get_the_same_roles_and_inputs(tmp_path):
    parquet.write_table(pa.table(LOG), tmp_path / "log.parquet")
    printed = write_csv(
        tmp_path / "printed.csv", LOG | {"tags": [str(tags) for tags in LOG["tags"]]}
    )
    encoding, *expected = roles_of(write_csv(tmp_path / "log.csv", LOG))
    assert (encoding.feature_names, encoding.row_ids) == (
        ["ITEM", "USER_ID", "TAGS", "PRICE"],
        ["REQUEST"],
    )
    for path in (tmp_path / "log.parquet", printed):
        other, *found = roles_of(path)
        np.testing.assert_equal(found, expected)
        np.testing.assert_equal(read_whole(tmp_path / "log.csv", other), expected)
    for tags, keys in zip(LOG["tags"], expected[0]["tags_keys"].tolist(), strict=True):
        assert keys == [*keys_of("tags", pa.array(tags, pa.string())), *[0] * (4 - len(tags))]


def test_a_toml_file_overrides_the_guesses(tmp_path):
    toml = """
        label = "price >= 7.5"
        [columns]
        bought = "ignore"
        User-ID = "ignore"
        ts = "number"
        tags = { length = 2, pooling = "sum", keys_of = "item" }
    """
    path = write_csv(tmp_path / "log.csv", LOG | {"tags": [f"{n}|5|6" for n in LOG["item"]]})
    encoding, inputs, labels = roles_of(path, toml)
    assert encoding.feature_names == ["ITEM", "TAGS", "TS"]
    assert (inputs["tags_keys"].shape, encoding.bag_columns[0].pooling) == ((200, 2), "sum")
    np.testing.assert_array_equal(inputs["tags_keys"][:, :1], inputs[KEY_INPUT])
    np.testing.assert_array_equal(labels, np.array(LOG["price"]) >= 7.5)
    labels = roles_of(path, 'label = "user_id=u3"')[2]
    assert np.flatnonzero(labels).tolist() == [*range(3, 200, 9)]


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("", "found no label column; .* --label .*bought"),
        ('label = "bougth"', "found 0 columns named bougth"),
        ('label = "price>3"', "expected COLUMN, COLUMN>=NUMBER or COLUMN=VALUE"),
        ("label = bought", "not valid TOML"),
        ('lable = "bought"', "lable: found"),
        ('label = "bought"\n[columns]\nitem = "key"', "columns.item.role: found"),
        ('label = "bought"\n[columns]\nitems = "id"', "found 0 columns named items"),
        ('label = "bought"\ncolumns.item = { role = "id", length = 2 }', "a bag's settings"),
        (
            'label = "item"\ncolumns = { user_id = "ignore", tags = "ignore", bought = "number" }',
            "no column of ids",
        ),
    ],
)
def test_choices_that_cannot_be_met(tmp_path, toml, cause):
    with pytest.raises(HotrowError, match=cause):
        roles_of(write_csv(tmp_path / "log.csv", LOG), toml)


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.1f} kg", "{:.0f}%"])
def test_amounts_with_a_unit_are_not_taken_for_ids(tmp_path, form):
    prices = [form.format(100 * price) for price in LOG["price"]]
    path = write_csv(tmp_path / "log.csv", LOG | {"price": prices})
    with pytest.raises(HotrowError, match="column price has numbers with a unit"):
        roles_of(path)
    assert "PRICE" in roles_of(path, 'label = "bought"\ncolumns.price = "id"')[0].id_columns


def test_a_side_file_adds_its_columns(tmp_path):
    path, items = write_csv(tmp_path / "log.csv", LOG), {"Item": [2.0, 1.0], "brand": ["b", "a"]}
    parquet.write_table(pa.table(items), tmp_path / "items.parquet")
    encoding, inputs, _ = roles_of(path, joins=[tmp_path / "items.parquet"])
    brands = pa.array([{1: "a", 2: "b"}.get(item) for item in LOG["item"]])
    assert encoding.id_columns[0] == "BRAND"
    np.testing.assert_array_equal(inputs[KEY_INPUT][:, 0], keys_of("brand", brands))
    for columns, cause in (
        ({"item": [1, 1], "brand": "ab"}, "found 2 rows whose item is '1'"),
        ({"sku": [1, 2], "brand": "ab"}, "cannot join on its first column, sku"),
    ):
        with pytest.raises(HotrowError, match=cause):
            roles_of(path, joins=[write_csv(tmp_path / "items.csv", columns)])


JOINED = """label = "bought"
columns = {user = "id", item = "ignore", price = "number", weight = "number"}"""


def joined(folder, items, prices):
    log = {"bought": [0, 1], "user": "ab", "item": items, "price": prices}
    side = write_csv(folder / "side.csv", {"item": [1, 2], "weight": ["0,5", "1,250"]})
    return roles_of(write_csv(folder / "log.csv", log), JOINED, joins=[side])[1]


def test_a_joined_file_has_its_own_decimal_mark(tmp_path):
    numbers = joined(tmp_path, [1, 2], ["0.100", "1.101"])["numerical_features"]
    np.testing.assert_allclose(np.expm1(numbers), [[0.1, 0.5], [1.101, 1.25]], rtol=1e-5)
    with pytest.raises(HotrowError, match=r"which may be 1\.1 or 1100"):
        joined(tmp_path, [1, 2], ["1.100", "2.101"])


def test_a_damaged_id_is_a_bad_row_even_if_it_only_joins(tmp_path):
    with pytest.raises(HotrowError, match=r"line 3: item: .*2\.42E\+05"):
        joined(tmp_path, [1, "2.42E+05"], [1, 2])


def test_a_column_twice_in_parquet_is_named(tmp_path):
    table = pa.table([[0, 1], [1, 2], [3, 4]], ["bought", "user", "user"])
    parquet.write_table(table, tmp_path / "log.parquet")
    with pytest.raises(HotrowError, match="found 2 columns named 'user'"):
        roles_of(tmp_path / "log.parquet")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ('price.keys_of = "item"', "this is a column of numbers"),
        ('tags.keys_of = "item"\nitem.keys_of = "user_id"', "item takes the keys of user_id"),
    ],
)
def test_keys_that_cannot_be_shared(tmp_path, columns, cause):
    with pytest.raises(HotrowError, match=cause):
        roles_of(write_csv(tmp_path / "log.csv", LOG), f'label = "bought"\n[columns]\n{columns}')


def test_a_model_that_trains_further_keeps_its_roles(tmp_path):
    encoding, *_ = roles_of(path := write_csv(tmp_path / "log.csv", LOG))
    same, other = (
        SchemaOverrides.model_validate({"columns": {"price": r}}) for r in ("number", "ignore")
    )
    assert keep_roles(Log.open(path), same, encoding).encoding == encoding
    with pytest.raises(HotrowError, match=r"price cannot be ignore, as its role .* is number"):
        keep_roles(Log.open(path), other, encoding)
