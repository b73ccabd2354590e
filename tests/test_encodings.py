"""Users' files read the same however their editor saved them."""

import shutil
from pathlib import Path

import pytest

from gradfuzz.commands.keep import keep
from gradfuzz.model.errors import UsageError
from gradfuzz.recording.folder import INDEX_FILE, prepare_folder
from gradfuzz.recording.reading import read_calls
from gradfuzz.store.files import read_text
from gradfuzz.store.known import read_known

FORMAT_2 = Path(__file__).parent / "format2"
ENTRY = 'format = 1\n[[issue]]\nid = "mine"\nreason = "{}"\nops = ["glu"]\nkinds = ["error"]\n'


@pytest.mark.parametrize(
    ("reason", "encoding"),
    [("尾块的梯度为零", "gbk"), ("尾块的梯度为零", "utf-16"), ("Größe ungültig", "cp1252")],
)
def test_keep_leaves_the_text_of_known_issues_whole(tmp_path, reason, encoding):
    (tmp_path / "known.toml").write_text(ENTRY.format(reason), encoding, newline="\r\n")
    keep(FORMAT_2 / "findings/relu-dba1f743.json", tmp_path, "原因")
    assert [issue.reason for issue in read_known([tmp_path / "known.toml"])] == [reason, "原因"]
    assert reason in (tmp_path / "known.toml").read_text("utf-8")


@pytest.mark.parametrize("text", ["± 3", ENTRY.format("encoding: gb18030 é梯"), "\x1b±\x00", ""])
def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path, text):
    (tmp_path / "file").write_text(text, "utf-8")
    assert read_text(tmp_path / "file") == text


def test_what_is_no_text_is_named(tmp_path):
    (tmp_path / "file").write_bytes(b"\x81\x00\xff\x01" * 50)
    with pytest.raises(UsageError, match="file: not a text file"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_recording_whose_index_was_saved_by_an_editor(tmp_path, encoding):
    folder = shutil.copytree(FORMAT_2 / "recording", tmp_path / "recording")
    (folder / INDEX_FILE).write_text((folder / INDEX_FILE).read_text(), encoding, newline="\r\n")
    expected = read_calls(FORMAT_2 / "recording")
    assert read_calls(folder) == expected
    prepare_folder(folder)
    assert read_calls(folder) == expected
