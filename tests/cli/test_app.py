import json
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image

import thyroscope
from tests.scanners.olympus import Stack, get_ets_path, write_vsi
from tests.synthetic import corrupt_tile, create_background, write_tiff
from thyroscope.cli.app import app, main
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.workflows.demo import run as demo_run


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run(*arguments):
        """Return the exit code, stdout and stderr of `thyroscope` with `arguments`."""
        monkeypatch.setattr(sys, "argv", ["thyroscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run


def test_commands_run_from_cohort_to_results(run_cli, cohort, slide, tmp_path):
    dataset, model, results = (tmp_path / name for name in ("dataset", "model", "results"))
    exit_code, stdout, _ = run_cli("tile", cohort, "--out", dataset, "--patch-size", 32)
    assert (exit_code, "200 patches" in stdout) == (0, True)
    exit_code, _, stderr = run_cli("train", dataset, "--out", model, "--epochs", 1, "--arch", "tcs-cnn")
    assert (exit_code, "Device: " in stderr) == (0, True)
    assert json.loads(run_cli("evaluate", model, dataset, "--json")[1])["patch"]["n"] == 40
    assert "AUC" in run_cli("evaluate", model, dataset)[1]
    exit_code, stdout, _ = run_cli("predict", slide, cohort, "--model", model, "--out", results)
    assert (exit_code, len(stdout.splitlines()), len(list(results.glob("*/")))) == (0, 11, 11)
    exit_code, stdout, _ = run_cli("export", results / "unseen", "--to", "csv", "--out", results)
    expected_paths = [str(results / f"unseen{table}.csv") for table in ("", ".bags", ".groups", ".nuclei")]
    assert (exit_code, stdout.splitlines()) == (0, expected_paths)
    assert run_cli("export", model, "--to", "csv", "--out", results)[0] == 1
    exit_code, stdout, _ = run_cli("review", model, dataset, "--count", "3")
    assert (exit_code, len(stdout.splitlines())) == (0, 4)


def test_version_matches_distribution(run_cli):
    assert run_cli("--version")[:2] == (0, f"Thyroscope {version('napari-thyroscope')}\n")


def test_tile_skips_unreadable_slide_and_exits_with_1_on_every_run(run_cli, slide, tmp_path):
    (tmp_path / "bad.svs").touch()
    (tmp_path / "cohort.csv").write_text(f"slide,label\nbad.svs,II\n{slide.name},VI")
    for _ in range(2):
        exit_code, stdout, stderr = run_cli("tile", tmp_path / "cohort.csv", "--out", tmp_path / "out")
        assert (exit_code, "from 1 slides" in stdout, "bad.svs is empty" in stderr) == (1, True, True)


def test_info_prints_slide_metadata(run_cli, tmp_path):
    path = write_tiff(tmp_path / "a.tif", create_background(200, 400), mpp=0.25, downsamples=(4,))
    description = json.loads(run_cli("info", path, "--json")[1])
    assert [description[key] for key in ("height", "width", "mpp")] == [200, 400, 0.25]
    assert (len(description["levels"]), len(description["regions"])) == (2, 1)
    assert "0.25 µm" in run_cli("info", path)[1]


def test_info_check_covers_every_level_and_region_without_identifiers(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    red, blue = create_background(512, 512, (200, 0, 0)), create_background(256, 256, (0, 0, 200))
    path = write_vsi(tmp_path / "Confidential.vsi", Stack([red], "Confidential"), Stack([blue, blue], codec="jpeg"))
    exit_code, stdout, _ = run_cli("info", path, "--check")
    assert (exit_code, "Confidential" in stdout, stdout.count("0 damaged tiles")) == (0, False, 6)
    (sheet,) = tmp_path.glob("check-*.png")
    with Image.open(sheet) as image:
        rows = np.asarray(image)[20::164, 170]
    assert rows == pytest.approx(np.array([red[0, 0]] * 2 + [blue[0, 0]] * 4), abs=2)

    get_ets_path(path, 1).write_bytes(get_ets_path(path, 1).read_bytes().replace(b"\xff\xd8", b"\0\0", 1))
    assert run_cli("info", path, "--check", "--out", sheet)[2].endswith("--overwrite.\n")
    exit_code, stdout, _ = run_cli("info", path, "--check", "--json")
    faults = [
        (level["region"], level["plane"], level["level"], level["faults"]) for level in json.loads(stdout)["check"]
    ]
    assert [level for level in faults if level[3]] == [(1, 0, 0, [{"y": 0, "x": 0, "cause": "it is not JPEG data"}])]
    assert (exit_code, "Confidential" in stdout) == (1, False)


def test_custom_aliases_file_applies_to_tile_and_predict(run_cli, model, slide, tmp_path):
    (tmp_path / "cohort.csv").write_text(f"File,Dx\n{slide.name},PTC")
    source = tmp_path / "cohort.csv", "--names", tmp_path / "lab.json"
    pairs = "--map", "File=slide", "--map", "Dx=label", "--map", "PTC=VI"
    assert "VI: 2" in run_cli("tile", *source, *pairs, "--out", tmp_path / "dataset")[1]
    assert run_cli("predict", *source, "--model", model.path, "--out", tmp_path / "results")[0] == 0
    assert run_cli("tile", *source, "--map", "PTC", "--out", tmp_path / "dataset")[0] == 2


@pytest.mark.parametrize("kind", ["missing", "empty", "truncated", "text"])
@pytest.mark.parametrize("subcommand", ["info", "view", "predict"])
def test_invalid_slide_prints_one_error_and_writes_nothing(run_cli, model, slide, tmp_path, kind, subcommand):
    bad = tmp_path / "bad.tif"
    if kind != "missing":
        bad.write_bytes({"empty": b"", "truncated": slide.read_bytes()[:1000], "text": b"hello"}[kind])
    options = ["--model", model.path, "--out", tmp_path / "out"] if subcommand == "predict" else []
    exit_code, stdout, stderr = run_cli(subcommand, bad, *options)
    assert (exit_code, stdout) == (1, "")
    assert stderr.splitlines()[-1].startswith(f"Error: {bad}")
    assert not (tmp_path / "out").exists()


def test_truncated_slide_prints_one_stderr_line_in_subprocess(slide):
    slide.write_bytes(slide.read_bytes()[:1000])
    process = subprocess.run([sys.executable, "-m", "thyroscope", "info", slide], capture_output=True, check=False)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)


def test_predict_continues_after_unreadable_slide_in_directory(run_cli, model, slide, tmp_path):
    (tmp_path / "a.svs").touch()
    assert run_cli("predict", tmp_path, "--model", model.path, "--out", tmp_path / "out")[0] == 1
    assert len(thyroscope.load_result(tmp_path / "out" / slide.stem).patches) == 5


def test_unreadable_patch_exits_with_1_on_every_run(run_cli, model, slide, tmp_path):
    corrupt_tile(slide, 0)
    assert [run_cli("predict", slide, "--model", model.path, "--out", tmp_path)[0] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    "command_line",
    [
        "tile {cohort} --recipe best",
        "tile {cohort} --mpp -1",
        "tile {cohort} --model-mpp nan",
        "tile {cohort} --classes II",
        "train {dataset} --arch vgg",
        "train {dataset} --epochs 0",
        "predict {cohort} --model {model} --device tpu",
        "predict {cohort} --model {model} --precision int4",
        "predict {cohort}",
    ],
)
def test_usage_error_exits_with_2(run_cli, cohort, dataset, model, tmp_path, command_line):
    arguments = [word.format(cohort=cohort, dataset=dataset.path, model=model.path) for word in command_line.split()]
    exit_code, _, stderr = run_cli(*arguments, "--out", tmp_path / "out")
    assert (exit_code, stderr.splitlines()[-1].startswith("Error: ")) == (2, True)
    assert not (tmp_path / "out").exists()


def test_demo_learns_synthetic_classes_and_saves_overview(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.cli.slides._has_display", lambda: False)
    monkeypatch.setattr(demo_run, "_PATIENTS_PER_CLASS", 3)
    # The same fields at half the resolution cost a quarter of the time.
    tiling = {"patch_size": 128, "mpp": 2 * DETECTOR_MPP}
    monkeypatch.setattr(demo_run, "TilingConfig", partial(demo_run.TilingConfig, **tiling))
    # With a quarter of the training patients, the network needs more epochs.
    monkeypatch.setattr(demo_run, "_TRAIN_CONFIG", demo_run._TRAIN_CONFIG.model_copy(update={"epochs": 32}))
    exit_code, stdout, _ = run_cli("demo", tmp_path)
    assert (exit_code, str(tmp_path / "unseen-layers.png") in stdout) == (0, True)
    assert (tmp_path / "unseen-layers.png").stat().st_size > 100_000
    (tmp_path / "unseen.csv").write_text("slide,patient\nunseen.ome.tif,new")
    expected = thyroscope.tile(tmp_path / "unseen.csv", tmp_path / "truth").patches
    merged = expected.merge(thyroscope.load_result(tmp_path / "results" / "unseen.ome").patches, on=["y", "x"])
    recall = (merged["label_x"] == merged["label_y"]).groupby(merged["label_x"]).mean()
    assert list(recall.index) == ["I", "II", "IV", "VI"]
    assert recall.min() > 0.75


@pytest.mark.parametrize(
    "subcommand", [command.name or command.callback.__name__.replace("_", "-") for command in app.registered_commands]
)
def test_help_shows_an_example(run_cli, subcommand):
    exit_code, stdout, _ = run_cli(subcommand, "--help")
    assert exit_code == 0
    assert re.search(rf"Examples?:\n +thyroscope {subcommand}\b", stdout)
