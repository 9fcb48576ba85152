"""The files that a directory scan lists, and those that it reports as skipped."""

from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import create_texture
from thyroscope.slides.formats.registry import find_skipped_files, find_slides


def test_only_files_that_could_be_slides_are_reported_as_skipped(tmp_path):
    pixels = create_texture(64, 64)
    write_mrxs(tmp_path / "a.mrxs", pixels)
    write_vsi(tmp_path / "b.vsi", Stack([pixels]))
    write_zarr(tmp_path / "c.zarr", [pixels])
    write_dicom(tmp_path / "d", [pixels], "1.2.{}")
    slide_names = ["e.QPTIFF", "f.avs", "g.jp2", "h.tf8"]
    skipped_names = ["II/i.ndpis", "II/j.svs.gz", "_orphan_/stack1/frame_t.ets", "k.webp", "no-extension"]
    ignored_names = ["a.geojson", "e.geojson.gz", "cohort.csv", ".l.webp", ".cache/m.webp", "Thumbs.db"]
    ignored_names += ["dataset/dataset.json", "dataset/parts/0", "out/a/result.json", "out/a/maps.bin"]
    for name in slide_names + skipped_names + ignored_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"II*\0")
    (tmp_path / "README").write_text("Scanned in May.")
    assert find_slides(tmp_path) == [tmp_path / name for name in ("a.mrxs", "b.vsi", "c.zarr", "d", *slide_names)]
    assert find_skipped_files(tmp_path) == sorted(tmp_path / name for name in skipped_names)
