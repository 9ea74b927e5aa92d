from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from hotrow import HotrowError
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import KEY_INPUT, signed_log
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
        ("x", RANDOM.choice(["a^b", "c", "b^d"], 500), "bag"),
        ("brand", RANDOM.integers(1, 460_000, 80), "id"),
        ("brand", [f"{n:,}" for n in RANDOM.integers(1, 460_000, 80)], "id"),
        ("ctr_by_brand", RANDOM.random(80).round(3), "number"),
        ("cate_2", RANDOM.integers(1, 460_000, 500), "id"),
        ("avg_by_brand", RANDOM.integers(1, 460_000, 500), "number"),
        ("x", [f"{n / 8} {n % 3}" for n in range(500)], "vector"),
        ("of_item", [f"[{n / 8}, -1e-05]" for n in range(500)], "vector"),
        ("x", RANDOM.choice(["[1.0, 2.0]", "[3.0]"], 500), "bag"),
        ("x", RANDOM.choice(["$5", "$7.50"], 500), "number"),
        ("x", RANDOM.choice(["$", "$$"], 500), "id"),
        ("x", RANDOM.choice(["1 Mar 2024", "March 9, 2024 1:05 PM"], 500), "ignore"),
        ("x", RANDOM.choice(["May", "June"], 500), "id"),
        ("day", 45_352 + RANDOM.random(500), "ignore"),
        ("salary", 45_352 + RANDOM.random(500), "number"),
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


@pytest.mark.parametrize("form", ["{:.1f} kg", "{:.0f}%"])
def test_amounts_with_a_unit_are_not_taken_for_ids(tmp_path, form):
    prices = [form.format(100 * price) for price in LOG["price"]]
    path = write_csv(tmp_path / "log.csv", LOG | {"price": prices})
    with pytest.raises(HotrowError, match="column price has numbers with a unit"):
        roles_of(path)
    assert "PRICE" in roles_of(path, 'label = "bought"\ncolumns.price = "id"')[0].id_columns


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"{'-' * (n < 0)}${abs(n):,.2f}",
        lambda n: f"(US$ {-n:.2f})" if n < 0 else f"US$ {n:.2f}",
        lambda n: f"{n:.2f}\xa0€".replace(".", ","),
        lambda n: f"EUR {n:.2f}" if n > 500 else f"{n:.2f}",
    ],
)
def test_prices_are_read_as_their_amounts(tmp_path, spell):
    amounts = [round(100 * price - 300.25, 2) for price in LOG["price"]]
    expected = roles_of(write_csv(tmp_path / "plain.csv", LOG | {"price": amounts}))
    prices = list(map(spell, amounts))
    np.testing.assert_equal(
        roles_of(write_csv(tmp_path / "a.csv", LOG | {"price": prices})), expected
    )
    for row, cause in (
        (0, "column price has amounts in .* and £"),
        (199, "price: found '£5', expected an amount in"),
    ):
        mixed = [*prices[:row], "£5", *prices[row + 1 :]]
        with pytest.raises(HotrowError, match=cause):
            roles_of(write_csv(tmp_path / "mixed.csv", LOG | {"price": mixed}))


def test_a_list_of_fractions_is_a_vector(tmp_path):
    vectors = RANDOM.normal(size=(200, 3)).round(4)
    lists = [None, *vectors[1:].tolist()]
    parquet.write_table(pa.table(LOG | {"look": lists}), tmp_path / "log.parquet")
    joined = [[str(number) for number in each or ()] for each in lists]
    vectors[0] = 0
    for path in tmp_path / "log.parquet", write_csv(tmp_path / "log.csv", LOG | {"look": joined}):
        encoding, inputs, _ = roles_of(path)
        assert (encoding.feature_names[-2:], encoding.vector_lengths) == (
            ["LOOK", "PRICE"],
            {"LOOK": 3},
        )
        expected = signed_log(np.column_stack([vectors, LOG["price"]]))
        np.testing.assert_allclose(inputs["numerical_features"], expected, atol=1e-6)
    for last in ["0.5"] * 2, ["0.5"] * 4:
        with pytest.raises(HotrowError, match=r"line 201, column look: .* a vector of 3 numbers"):
            roles_of(write_csv(path, LOG | {"look": [*joined[:-1], last]}))
    with pytest.raises(HotrowError, match="column look has lists of 2 to 3 numbers"):
        roles_of(write_csv(path, LOG | {"look": [v[: 2 + n % 2] for n, v in enumerate(joined)]}))


@pytest.mark.parametrize(
    "names",
    [["bought", "101", "121", "3"], ["bought", "1", "2", "user"], ["0", "1", "2", "3"]],
)
@pytest.mark.parametrize("title", ["", "Clicks in 2024,,,\n"])
def test_names_that_are_numbers(tmp_path, names, title):
    rows = [f"{n % 2},{n % 3},u{n % 7},i{n % 5}\n" for n in range(60)]
    (path := tmp_path / "log.csv").write_text(title + ",".join(names) + "\n" + "".join(rows))
    assert Log.open(path).columns == names
    assert roles_of(path, f'label = "{names[0]}"')[2].tolist() == [0, 1] * 30


@pytest.mark.parametrize("row", ["{0},{1},{2}", "{0},u{1},i{2},s{1}{2}", "u{1},i{2},x{2},true"])
def test_a_missing_header_is_named(tmp_path, row):
    text = "".join(row.format(n % 2, n * 7919, n + 100) + "\n" for n in range(60))
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(HotrowError, match=r"line 1: .* the header is missing"):
        Log.open(path)


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_repeated_header_is_named(tmp_path, start):
    whole = write_csv(tmp_path / "log.csv", LOG)
    encoding, *_ = roles_of(whole)
    whole.write_text(whole.read_text() + start + whole.read_text())
    with pytest.raises(HotrowError, match="line 202: this line repeats the header"):
        read_whole(whole, encoding)


def test_dates_that_are_partly_a_spreadsheets_numbers_are_refused(tmp_path):
    encoding, *_ = roles_of(write_csv(tmp_path / "log.csv", LOG))

    def times(cells):
        log = Log.open(write_csv(tmp_path / "log.csv", LOG | {"ts": cells * 100}))
        (batch,) = read_batches(log, encoding, time_column="ts")
        return batch.parsed.times[:2].tolist()

    assert times(["45352.5", "45353"]) == [45352.5, 45353]
    with pytest.raises(HotrowError, match="column ts has both dates and a spreadsheet's numbers"):
        times(["45352.5", "2 Mar 2024"])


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
