import numpy as np
import pytest
import shapely

from thyroscope.nuclei.outlines import build_polygons
from thyroscope.synthetic.smears import compute_max_radius, draw_smear

SIZE = 384
LAYOUT = [["II", "", "VI"], ["I", "IV", ""]]


@pytest.mark.parametrize("stain_name", ["romanowsky", "pap"])
def test_groups_lie_in_their_squares_and_nuclei_are_where_the_labels_say(stain_name):
    radii = np.full((2, 3), compute_max_radius(SIZE)).tolist()
    smear = draw_smear(LAYOUT, 0, radii, stain_name=stain_name, square_size=SIZE, has_blood=False)
    assert [group.label for group in smear.groups] == ["II", "VI", "I", "IV"]
    nuclei = build_polygons(smear.centers, smear.radii)
    mean_areas = {}
    for (label, outline), (row, column) in zip(smear.groups, [(0, 0), (0, 2), (1, 0), (1, 1)], strict=True):
        assert shapely.box(column * SIZE, row * SIZE, (column + 1) * SIZE, (row + 1) * SIZE).contains(outline)
        is_inside = shapely.contains_xy(outline, *smear.centers.T[::-1])
        assert is_inside.sum() < 5 if label == "I" else is_inside.sum() >= 10
        mean_areas[label] = shapely.area(nuclei[is_inside]).mean()
    assert mean_areas["II"] < mean_areas["IV"] < mean_areas["VI"]
    green = smear.pixels[..., 1]
    assert np.median(green[*smear.centers.astype(int).T]) < 130
    assert green[:SIZE, SIZE : 2 * SIZE].min() > 220


def test_blood_surrounds_the_groups_and_leaves_some_background():
    smear = draw_smear([["II", ""]], 0)
    is_stained = smear.pixels[..., 1] < 200
    is_outside = ~shapely.contains_xy(smear.groups[0].outline.buffer(20), *np.indices(is_stained.shape)[::-1, ::8, ::8])
    assert 0.03 < is_stained[::8, ::8][is_outside].mean() < 0.5


def test_seed_determines_the_smear():
    first, same, other = (draw_smear([["VI"]], seed, square_size=256).pixels for seed in (0, 0, 1))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
