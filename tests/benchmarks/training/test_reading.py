from unittest import mock

import pytest

from hotrow import HotrowError
from hotrow.benchmarks.training import reading
from hotrow.features.encoding.roles import SchemaOverrides, assign_roles
from hotrow.features.readers.log import Log
from hotrow.features.synthetic import write_synthetic_log


def test_the_two_splitters_must_give_the_same_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_setaffinity", mock.Mock())
    write_synthetic_log(log := tmp_path / "log.tsv", 200)
    encoding = assign_roles(Log.open(log), SchemaOverrides()).encoding
    assert "pyarrow" in reading.reading_rate(log, encoding).baseline_name

    split = reading._split_with_arrow
    monkeypatch.setattr(
        reading, "_split_with_arrow", lambda file, chunk, line: split(file, chunk.upper(), line)
    )
    with pytest.raises(HotrowError, match="different inputs"):
        reading.reading_rate(log, encoding)
