import json
import shutil

import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

import thyroscope
from tests.nuclei.fields import render_field
from tests.synthetic import write_annotations, write_tiff
from thyroscope.cli.app import app
from thyroscope.datasets.field_images import FieldImage
from thyroscope.inference.detector import load_cell_detector
from thyroscope.models.detector import DetectorNetwork
from thyroscope.nuclei.channels import AREA_STRIDE, Channel
from thyroscope.nuclei.weights import DetectorManifest, load_detector_weights, load_shipped_weights
from thyroscope.progress import Progress
from thyroscope.training.detector_samples import TARGET_SCALE, UNKNOWN
from thyroscope.training.field_samples import create_field_sample, outline_nuclei
from thyroscope.workflows.train_detector import train_detector_job


@pytest.fixture
def directory(tmp_path):
    """A directory with one image that has no pixel size, and a point on each of its nuclei."""
    pixels, canvas = render_field()
    path = write_tiff(tmp_path / "fields" / "Jane Doe.tif", pixels, mpp=None)
    write_annotations(path.with_suffix(".geojson"), (None, shapely.MultiPoint(canvas.centers[:, ::-1])))
    return path.parent


@pytest.mark.parametrize("zoom", [1, 1.25])
def test_sample_is_supervised_only_in_the_field_and_points_train_no_outline(zoom):
    pixels, canvas = render_field()
    (point_y, point_x), polygon = canvas.centers[0], shapely.Point(250, 100).buffer(8)
    field = shapely.box(8, 40, 300, 220)
    image = FieldImage(pixels, field, (shapely.Point(point_x, point_y), polygon), np.zeros(2), np.ones(2))
    centers, radii = outline_nuclei(image, load_cell_detector(load_shipped_weights(), "cpu"))
    assert radii[0].mean() == pytest.approx(canvas.radii[0].mean(), rel=0.2)
    sample = create_field_sample(image, centers, radii, zoom)

    def get_targets(y, x):
        return sample.targets[int(zoom * y / 2), int(zoom * x / 2)]

    assert (
        min(get_targets(point_y, point_x)[Channel.CENTER], get_targets(100, 250)[Channel.CENTER]) > 0.8 * TARGET_SCALE
    )
    assert list(get_targets(180, 250)[[Channel.CENTER, Channel.BLOOD]]) == [0, UNKNOWN]
    for y, x in ((20, 250), (100, 320), (100, 298)):
        assert (get_targets(y, x) == UNKNOWN).all()
    assert sample.centers == pytest.approx(zoom * np.array([[100, 250]]))
    assert sample.radii == pytest.approx(8 * zoom, rel=0.01)


def test_fine_tuning_raises_the_score_of_missed_nuclei_and_retains_the_blood_map(directory, tmp_path):
    network = DetectorNetwork.deserialize(load_shipped_weights().content)
    network.map_head.bias.data.view(len(Channel), -1)[Channel.CENTER] -= 1.5
    (parent := tmp_path / "parent").mkdir()
    (parent / "detector.safetensors").write_bytes(network.serialize())
    output_path = thyroscope.train_detector(directory, tmp_path / "detector", mpp=0.5, detector=parent, steps=12)
    pixels, canvas = render_field()
    centers = canvas.centers
    rows, columns = (centers // AREA_STRIDE).astype(int).T
    before, after = (
        load_cell_detector(load_detector_weights(path), "cpu").detect(pixels[None]).maps[0]
        for path in (parent, output_path)
    )
    assert after[Channel.CENTER, rows, columns].mean() > before[Channel.CENTER, rows, columns].mean() + 0.02
    is_blood = canvas.blood_mask[AREA_STRIDE // 2 :: AREA_STRIDE, AREA_STRIDE // 2 :: AREA_STRIDE]
    assert after[Channel.CENTER][is_blood].mean() < 0.05
    assert ((after[Channel.BLOOD] > 0.5) == is_blood).mean() > 0.85
    manifest = DetectorManifest.read(output_path)
    assert manifest.parent_fingerprint == load_detector_weights(parent).fingerprint
    assert (manifest.field_count, manifest.nucleus_count) == (1, len(centers))
    assert {path.name for path in output_path.glob("[!.]*")} == {"detector.json", "detector.safetensors"}
    assert "Jane" not in json.dumps(manifest.model_dump())


def test_command_reads_a_table_and_replaces_its_output_only_when_asked(directory, tmp_path):
    (table := tmp_path / "cohort.csv").write_text("slide,mpp,annotations\nfields/Jane Doe.tif,0.5,nuclei.geojson\n")
    shutil.move(directory / "Jane Doe.geojson", tmp_path / "nuclei.geojson")
    command = ["train-detector", str(table), "--out", str(tmp_path / "detector"), "--steps", "1"]
    assert CliRunner().invoke(app, command).exit_code == 0
    weights = load_detector_weights(tmp_path / "detector")
    assert "already up to date" in CliRunner().invoke(app, command).output
    write_annotations(tmp_path / "nuclei.geojson", ("Nucleus", shapely.Point(96, 128)))
    assert "--overwrite" in str(CliRunner().invoke(app, command).exception)
    assert load_detector_weights(tmp_path / "detector") == weights
    assert CliRunner().invoke(app, [*command, "--overwrite"]).exit_code == 0
    assert DetectorManifest.read(tmp_path / "detector").nucleus_count == 1


def test_canceled_job_leaves_no_detector_and_can_be_repeated(directory, tmp_path):
    job = train_detector_job(directory, tmp_path / "detector", mpp=0.5)
    next(event for event in job if isinstance(event, Progress) and event.stage == "Rendering tiles")
    job.close()
    with pytest.raises(thyroscope.ThyroscopeError, match="unfinished"):
        load_detector_weights(tmp_path / "detector")
    assert DetectorManifest.read(thyroscope.train_detector(directory, tmp_path / "detector", mpp=0.5, steps=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mpp": None}, "records no pixel size"), ({"steps": 0}, "--steps"), ({"seed": -1}, "--seed")],
)
def test_invalid_option_is_rejected_before_anything_is_written(directory, tmp_path, options, message):
    with pytest.raises(thyroscope.ThyroscopeError, match=message):
        thyroscope.train_detector(directory, tmp_path / "detector", **{"mpp": 0.5} | options)
    assert not (tmp_path / "detector").exists()


def test_cohort_without_nuclei_is_rejected(directory, tmp_path, caplog):
    write_annotations(directory / "Jane Doe.geojson", ("Field", shapely.box(200, 0, 384, 256)))
    shutil.copy(directory / "Jane Doe.tif", directory / "other.tif")
    with pytest.raises(thyroscope.ThyroscopeError, match="no marked nuclei"):
        thyroscope.train_detector(directory, tmp_path / "detector", mpp=0.5)
    assert "no annotations: other.tif" in caplog.text
