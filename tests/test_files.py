"""Writing to whatever a path turns out to be, and reading JSON however it was saved."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest

from fused_vendor.core import files


def test_a_replaced_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    files.write_atomically(link, "×")
    assert link.is_symlink()
    assert (target.read_text(encoding="utf-8"), stat.S_IMODE(target.stat().st_mode)) == ("×", 0o600)


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.check_writable(fifo)
        files.write_atomically(fifo, "text")
        assert reader.read() == "text"
    assert fifo.is_fifo()


def test_a_log_that_takes_standard_output_is_added_to(tmp_path, monkeypatch):
    (log := tmp_path / "log").write_text("earlier ")
    with log.open("a") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        files.write_atomically(Path(f"/dev/fd/{stream.fileno()}"), "new")
    assert log.read_text() == "earlier new"


@pytest.mark.parametrize("name", ["/proc/run.json", ".", "absent/a", "file/a", "loop", "astray", "a" * 300])
def test_what_cannot_be_written_is_refused_beforehand(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "astray").symlink_to("absent/a")
    with pytest.raises(OSError, match="cannot be written"):
        files.check_writable(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_opens_as_windows_saves_it(tmp_path, encoding):
    content = {"format": "f", "version": 1, "name": "×"}
    (tmp_path / "a").write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert files.read_versioned(tmp_path / "a", "f", 1, "a file", ValueError) == content


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("1", 'version must be a number, not the text "1"'),
        (True, "version must be a number, not true"),
        (None, "version must be a number, not null"),
        (2, "has format version 2, and 1 is supported"),
    ],
)
def test_a_bad_version_names_its_cause(tmp_path, version, message):
    (tmp_path / "a").write_text(json.dumps({"format": "f", "version": version}))
    with pytest.raises(ValueError, match=message):
        files.read_versioned(tmp_path / "a", "f", 1, "a file", ValueError)
