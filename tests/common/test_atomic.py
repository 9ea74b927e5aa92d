import os
import stat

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


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_replacement_keeps_the_owner_and_mode(tmp_path):
    out, owner = (
        tmp_path / "out",
        (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid()),
    )
    out.mkdir(mode=0o700)
    (out / "a").touch(0o600)
    os.chown(out / "a", *owner)
    with replacing_folder(out, "a") as draft:
        (draft / "a").write_text("second")
        assert mode_of(draft.parent) == 0o700
    with replacing_file(out / "a") as draft:
        draft.write_text("third")
    status = (out / "a").stat()
    assert (mode_of(out), mode_of(out / "a"), status.st_uid, status.st_gid) == (
        0o700,
        0o600,
        *owner,
    )


def test_a_private_draft_is_not_made_public_by_what_it_replaces(tmp_path):
    (tmp_path / "out").touch()
    (tmp_path / "out").chmod(0o644)
    with replacing_file(tmp_path / "out") as draft:
        draft.touch(0o600)
    assert mode_of(tmp_path / "out") == 0o600
