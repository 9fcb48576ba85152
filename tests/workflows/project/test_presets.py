import pytest
import shapely

from tests.synthetic import PATCH_SIZE, create_background, create_texture, write_annotations, write_tiff
from thyroscope.models.config import TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.project import preset_costs
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.presets import Preset, recommend_preset
from thyroscope.workflows.project.tiling import tile_project_job


@pytest.mark.parametrize(
    ("minutes", "labeled_count", "expected"),
    [
        ((1, 2, 5), 1000, Preset.BEST),
        ((1, 20, 90), 1000, Preset.STANDARD),
        ((5, 60, 90), 1000, Preset.QUICK),
        ((1, 2, 5), 50, Preset.QUICK),
    ],
)
def test_recommendation_depends_on_the_time_and_the_label_count(minutes, labeled_count, expected):
    assert (
        recommend_preset({preset: 60 * value for preset, value in zip(Preset, minutes, strict=True)}, labeled_count)
        is expected
    )


def test_estimated_patch_counts_are_near_those_of_tiling(tmp_path, monkeypatch):
    (slides := tmp_path / "slides").mkdir()
    pixels = create_background(32 * PATCH_SIZE, 32 * PATCH_SIZE)
    pixels[:640, :640] = create_texture(640, 640) // 2
    write_tiff(slides / "a.tif", pixels)
    (slides / "unreadable.tif").write_bytes(b"text")
    project = run_job(open_project_job(slides))
    project.update_settings(tiling=TilingConfig(patch_size=PATCH_SIZE, drops_blood=False))
    configs = dict.fromkeys(Preset, TrainConfig.from_options(widths="4"))
    assert run_job(preset_costs.estimate_presets_job(project, configs, "cpu")) is None
    write_annotations(slides / "a.geojson", ("VI", shapely.Point(320, 320).buffer(200)), ("II", shapely.Point(9, 9)))
    project.edit_rows({name: {"label": "VI"} for name in project.rows})
    project.edit_rows({project.find_slide_name(slides / "a.tif"): {"annotations": "../a.geojson"}})
    counts = []
    monkeypatch.setattr(preset_costs, "estimate_run_seconds", lambda _, __, *pair: counts.append(pair) or 1)
    run_job(preset_costs.estimate_presets_job(project, configs, "cpu"))
    labels = run_job(tile_project_job(project)).patches["label"]
    assert counts[0] == pytest.approx((labels.count(), len(labels)), rel=0.3)
