"""A small project of rendered smears with cell groups, a cross-validated model and its results."""

import thyroscope
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.demo.smears import save_smear
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.tiling import tile_project_job

SLIDE_COUNT = 8


def get_slide_label(index):
    return ("II", "VI")[index % 2]


def write_smear_project(directory, folds=2):
    """Each slide has two annotated groups of its label. Its patient is "Name<index>", and two sites alternate."""
    rows = ["slide,patient,label,site"]
    for index in range(SLIDE_COUNT):
        save_smear(directory / f"smear{index}.tif", [[get_slide_label(index)] * 2], seed=index, radii=[[60, 80]])
        rows.append(f"smear{index}.tif,Name{index},{get_slide_label(index)},{'AB'[index // 2 % 2]}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    project = run_job(open_project_job(directory / "cohort.csv", "I,II,VI"))
    project.update_settings(tiling=TilingConfig(patch_size=32, mpp=2.0))
    dataset = run_job(tile_project_job(project, "cpu"))
    model_path = project.get_next_model_path()
    thyroscope.train(dataset, model_path, arch="tcs-cnn", widths="8,16", epochs=6, folds=folds)
    thyroscope.predict_all(project.table_path, model_path, out=project.get_results_directory(model_path))
    project.update_settings(model=project.format_path(model_path))
    return project.directory
