import json
import os
from pathlib import Path
from typing import ClassVar

import pytest

from thyroscope import ThyroscopeError, storage


class Manifest(storage.Manifest):
    kind: ClassVar[str] = "evaluation"


def write_output(directory, inputs, fail=False):
    with Manifest(inputs=inputs).stage_files(directory) as staging_directory:
        (staging_directory / "data").write_text(inputs)
        if fail:
            raise OSError(28, "No space left on device")


def test_failed_first_write_leaves_no_files(tmp_path):
    with pytest.raises(ThyroscopeError, match="No space left"):
        write_output(tmp_path / "out", "a", fail=True)
    assert not list(tmp_path.iterdir())


def test_failed_overwrite_keeps_the_previous_content(tmp_path):
    write_output(tmp_path, "old")
    with pytest.raises(ThyroscopeError):
        write_output(tmp_path, "new", fail=True)
    assert Manifest.read(tmp_path).inputs == (tmp_path / "data").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_overwrite_preserves_user_files(tmp_path):
    write_output(tmp_path, "old")
    (tmp_path / "notes.txt").write_text("mine")
    write_output(tmp_path, "new")
    assert [(tmp_path / name).read_text() for name in ("data", "notes.txt")] == ["new", "mine"]


def test_directory_with_unrelated_files_is_rejected(tmp_path):
    (tmp_path / "slide.svs").touch()
    with pytest.raises(ThyroscopeError, match="holds other files"):
        Manifest.is_current(tmp_path, "a", overwrite=True)


@pytest.mark.parametrize(("text", "cause"), [(json.dumps({"format_version": 99}), "newer"), ("{", "damaged")])
def test_invalid_manifest_error_names_the_cause(tmp_path, text, cause):
    Manifest.get_path(tmp_path).write_text(text)
    with pytest.raises(ThyroscopeError, match=cause):
        Manifest.read(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a directory")
def test_renames_are_followed_by_a_directory_sync(tmp_path, monkeypatch):
    events = []
    replace = Path.replace
    directory_inode = tmp_path.stat().st_ino
    monkeypatch.setattr(os, "fsync", lambda file: events.extend(["sync"] * (os.fstat(file).st_ino == directory_inode)))
    monkeypatch.setattr(Path, "replace", lambda source, target: events.append(target.name) or replace(source, target))
    write_output(tmp_path, "a")
    storage.write_file(tmp_path / "other", b"")
    assert events == ["sync", "data", "sync", "evaluation.json", "sync", "other", "sync"]
