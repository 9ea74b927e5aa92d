import pytest

from hotrow import HotrowError
from hotrow.common.atomic import replacing_file, replacing_folder


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing_file(tmp_path / "out") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"out": "old"}


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    out = tmp_path / "out"
    with replacing_folder(out, "ab") as draft:
        (draft / "a").touch()
    with pytest.raises(OSError, match="full"), replacing_folder(out, "ab") as draft:
        (draft / "b").touch()
        raise OSError("full")
    assert sorted(tmp_path.rglob("*")) == [out, out / "a"]
    with replacing_folder(out, "ab") as draft:
        (draft / "b").touch()
    assert sorted(tmp_path.rglob("*")) == [out, out / "b"]


def test_a_folder_with_someone_elses_file_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with (
        pytest.raises(HotrowError, match=r"holds thesis\.tex"),
        replacing_folder(tmp_path, ["key"]),
    ):
        pass
    assert (tmp_path / "thesis.tex").exists()
