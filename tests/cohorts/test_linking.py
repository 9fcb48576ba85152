import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.cohorts.hashes import hash_thumbnail, match_thumbnail_hashes
from thyroscope.cohorts.linking import link_patients
from thyroscope.datasets.dataset import Dataset, DatasetManifest
from thyroscope.datasets.splits import plan_splits
from thyroscope.preprocessing.config import TilingConfig

FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


@st.composite
def draw_id_spelling(draw, number):
    digits = str(number)
    if number % 2:
        text = draw(st.sampled_from([digits, f"00{digits}", f"{digits}.0", f"{digits[:2]}-{digits[2:]}"]))
    else:
        text = "".join(draw(st.sampled_from(part)) for part in ("Pp", ["", "-", "_", " ", "  "], ["", "0"])) + digits
    return text.translate(FULL_WIDTH) if draw(st.booleans()) else text


@given(st.data(), st.lists(st.integers(1000, 9999), min_size=6, max_size=10, unique=True), st.sampled_from([None, 3]))
def test_id_spellings_never_leak_a_patient_across_splits(data, numbers, fold_count):
    true_ids = [number for number in numbers for _ in range(2)]
    names = [f"{index}.tif" for index in range(len(true_ids))]
    slides = pd.DataFrame({"slide": names, "specimen": names, "fingerprint": names, "fold": None})
    slides["patient"] = [data.draw(draw_id_spelling(number)) for number in true_ids]
    slides["person"] = link_patients(slides)
    assert slides["person"].nunique() == len(numbers)
    patches = slides[["slide", "patient"]].assign(label=["II", "VI"] * len(numbers), part="", part_row=0)
    manifest = DatasetManifest(inputs="", classes=("II", "VI"), tiling=TilingConfig(), knows_patients=True, left_out={})
    plan = plan_splits(Dataset(None, manifest, patches, slides), fold_count, None, {}, set())
    for split in (plan.final, *plan.folds):
        assert split.roles.nunique() > 1
        assert split.roles.groupby(np.array(true_ids)).nunique().max() == 1


@pytest.mark.parametrize(("correlation", "expected"), [(0.995, True), (0.8, False), (0, False)])
def test_thumbnail_hashes_differ_in_proportion_to_the_angle(correlation, expected):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(1024, 100)))[0].T.astype(np.float32)
    originals = basis[:50]
    copies = correlation * basis[:50] + np.sqrt(1 - correlation**2) * basis[50:]
    original_hashes, copy_hashes = ([hash_thumbnail(row) for row in rows] for rows in (originals, copies))
    distances = [
        (int(original_hash, 16) ^ int(copy_hash, 16)).bit_count()
        for original_hash, copy_hash in zip(original_hashes, copy_hashes, strict=True)
    ]
    assert np.mean(distances) == pytest.approx(256 * np.arccos(correlation) / np.pi, abs=3)
    assert match_thumbnail_hashes(copy_hashes, original_hashes).tolist() == [expected] * 50
