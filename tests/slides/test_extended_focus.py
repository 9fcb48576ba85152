import cv2
import numpy as np
import pytest

from tests.scanners.multi_file import write_zarr
from tests.synthetic import compute_mean_abs_difference
from thyroscope import open_slide
from thyroscope.slides.display import create_extended_focus_levels


@pytest.mark.parametrize("seed", range(3))
def test_each_strip_comes_from_its_sharp_plane_without_seams(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sharp = cv2.GaussianBlur(rng.integers(1, 256, (128, 384, 3), np.uint8), (0, 0), 1)
    planes = [cv2.GaussianBlur(sharp, (0, 0), 3) for _ in range(3)]
    for plane, left in zip(planes, 128 * rng.permutation(3), strict=True):
        plane[:, left : left + 128] = sharp[:, left : left + 128]
    write_zarr(tmp_path / "a.zarr", planes)
    with open_slide(tmp_path / "a.zarr") as slide:
        fused = slide.read_extended_focus(0, 0, 128, 384)
        assert np.array_equal(slide.read_extended_focus(30, 100, 50, 60), fused[30:80, 100:160])
        assert np.array_equal(create_extended_focus_levels(slide)[0].compute(), fused)
    assert compute_mean_abs_difference(fused[20:-20, 20:-20], sharp[20:-20, 20:-20]) < 0.5
    assert all(compute_mean_abs_difference(plane, sharp) > 8 for plane in planes)
