"""The manual's examples, run in order on a tiny cohort."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import shapely
from distributed import LocalCluster
from typer.testing import CliRunner

import thyroscope
from tests.synthetic import create_background, draw_spots, write_annotations, write_svs, write_tiff
from thyroscope.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "commands.md", ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_examples(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    rows = ["slide,patient,label"]
    for index, label in enumerate(["II", "VI"] * 5):
        write_tiff(
            tmp_path / f"{index}.tif",
            draw_spots(create_background(256, 256), {(index % 4, index // 4): label}, size=64),
        )
        rows.append(f"{index}.tif,P{index},{label}")
    (tmp_path / "cohort.csv").write_text("\n".join(rows))
    (tmp_path / "new").mkdir()
    write_svs(tmp_path / "new" / "case.svs", draw_spots(create_background(512, 512), {(2, 2): "VI"}, size=64))
    field_path = write_tiff(tmp_path / "fields" / "a.tif", draw_spots(create_background(96, 96), {(1, 1): "II"}))
    write_annotations(field_path.with_suffix(".geojson"), ("Nucleus", shapely.Point(48, 48)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_python_examples_run(working_directory, monkeypatch, capsys):
    namespace = {}
    monkeypatch.setattr("thyroscope.models.config._DEFAULT_WIDTHS", (8, 16))
    (example,) = find_examples("python", [ROOT / "docs" / "python.md"])
    exec(example, namespace)
    assert namespace["pixels"].shape == (512, 512, 3)
    assert "needs review" in capsys.readouterr().out

    class LocalSlurmCluster(LocalCluster):
        def __init__(self, security, **job_options):
            dashboard = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
            super().__init__(n_workers=0, security=security, host="127.0.0.1", silence_logs=50, **dashboard)

        def scale(self, n=1, jobs=None):
            return super().scale(n)

    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=LocalSlurmCluster))
    (example,) = find_examples("python", [ROOT / "docs" / "scale.md"])
    exec(example, namespace)
    assert (namespace["problems"], len(list((working_directory / "results").glob("*/result.json")))) == ([], 11)


def test_command_examples_run(working_directory, encoders, monkeypatch):
    """Training runs for one epoch, a tiny encoder replaces downloads, and `experiment` runs with --estimate."""
    launch_calls = []
    monkeypatch.setitem(
        sys.modules,
        "thyroscope.plugin.launch",
        SimpleNamespace(launch=lambda *arguments: launch_calls.append(arguments)),
    )
    monkeypatch.setattr("thyroscope.cli.slides._has_display", lambda: True)
    monkeypatch.setenv("NAPARI_ASYNC", "0")
    lines = [line.strip() for block in find_examples("sh") for line in block.splitlines()]
    lines = [
        line.replace("case.vsi", "new/case.svs") for line in dict.fromkeys(lines) if line.startswith("thyroscope ")
    ]
    assert len(lines) > 15
    for line in lines:
        command = shlex.split(line.replace("--folds 5", "--folds 2"), comments=True)[1:]
        if command[0] == "train":
            command += [
                "--epochs",
                "1",
                *(["--encoder", str(encoders["vit"])] if "--encoder" in command else ["--widths", "4"]),
            ]
        elif command[0] == "train-detector":
            command += ["--steps", "1"]
        elif command[0] == "experiment":
            command += ["--estimate", "--no-ablation", "--baselines", "", "--patch-size", "32"]
        invocation = CliRunner().invoke(app, command + ["--overwrite"] * ("--map" in command or "--codes" in command))
        assert invocation.exit_code == 0, (line, invocation.output, invocation.exception)
    assert any(viewable and viewable.result for viewable, *_ in launch_calls)
    assert thyroscope.load_model("model-to-share").manifest.roles == {}
