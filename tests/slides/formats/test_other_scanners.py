"""What is particular to VMS and iSyntax."""

import sys

import pytest

from tests.scanners.catalog import PIXELS
from tests.scanners.hamamatsu import write_vms
from thyroscope import ThyroscopeError, open_slide
from thyroscope.slides.formats.registry import find_skipped_files, find_slides


def test_the_images_of_a_vms_are_not_slides_and_a_missing_one_is_named(tmp_path):
    write_vms(tmp_path / "a.vms", PIXELS)
    assert (find_slides(tmp_path), find_skipped_files(tmp_path)) == ([tmp_path / "a.vms"], [])
    (tmp_path / "a-part-1.jpg").unlink()
    with pytest.raises(ThyroscopeError, match=r"needs a-part-1\.jpg beside it"):
        open_slide(tmp_path / "a.vms")


def test_isyntax_names_its_missing_extra_and_rejects_other_content(tmp_path, monkeypatch):
    (tmp_path / "a.iSyntax").write_bytes(bytes(range(256)) * 4)
    with pytest.raises(ThyroscopeError, match="iSyntax header is missing"):
        open_slide(tmp_path / "a.iSyntax")
    monkeypatch.setitem(sys.modules, "isyntax", None)
    with pytest.raises(ThyroscopeError, match=r'pip install "napari-thyroscope\[isyntax\]"'):
        open_slide(tmp_path / "a.iSyntax")
