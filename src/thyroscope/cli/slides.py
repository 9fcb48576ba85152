"""The commands that view, tile, classify and export slides."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from thyroscope.cli.console import run_for_each_slide, run_with_progress
from thyroscope.cli.options import (
    DEFAULT_CLASS_LIST,
    AliasesPath,
    AllowCoarse,
    AsJson,
    Classes,
    DetectorPath,
    Device,
    Encoding,
    MaxPatches,
    Mpp,
    Overwrite,
    PatchSize,
    Scheduler,
)
from thyroscope.errors import FileError, ThyroscopeError


def demo(
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="Output directory. Default: the user cache.")
    ] = None,
    no_view: Annotated[bool, Option("--no-view", help="Save an overview image without opening napari.")] = False,
    practice: Annotated[bool, Option("--practice", help="Only generate the slides for the tutorial.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Run the pipeline on synthetic slides.

    Generates a small cohort, trains a model, and shows its predictions for a new slide.

    \b
    Example:
      thyroscope demo
    """
    from thyroscope.workflows.demo.run import demo_job, practice_job

    if practice:
        print(f"Slides: {run_with_progress(practice_job(directory))}")
        return
    outcome = run_with_progress(demo_job(directory, overwrite))
    print(f"Overview image: {outcome.overview}", flush=True)
    if not no_view and _has_display():
        view(outcome.slide, model=outcome.model, result=outcome.result.path)


def view(
    slide: Annotated[Path | None, Argument(help="The slide to open.")] = None,
    model: Annotated[Path | None, Option(help="Model directory to predict with.")] = None,
    result: Annotated[Path | None, Option(help="Result directory to overlay on the slide.")] = None,
    mpp: Mpp = None,
    project: Annotated[
        Path | None, Option(help="A project, or a slide directory or cohort table to create one from.")
    ] = None,
    extended_focus: Annotated[
        bool, Option("--extended-focus", help="Show each Z-stack with its focal planes fused.")
    ] = False,
) -> None:
    """Open napari with the Thyroscope panel.

    \b
    Examples:
      thyroscope view case.svs --model model
      thyroscope view --result results/case
    """
    from thyroscope.workflows.view import open_for_viewing

    viewable = open_for_viewing(slide, result, mpp) if slide or result else None
    if model and not model.is_dir():
        raise FileError(f"{model} is not a model. Pass the directory that contains model.json.")
    if project and not project.exists():
        raise FileError(f"{project}: no such file or directory. Check the path.")
    if not _has_display():
        raise ThyroscopeError("There is no display. Use a desktop session, or ssh -X.")
    # napari reads these on import. Setting them afterwards would rewrite the user's napari settings.
    os.environ.setdefault("NAPARI_ASYNC", "1")
    for name in ("GEOMETRY", "STATE"):
        os.environ.setdefault(f"NAPARI_APPLICATION_SAVE_WINDOW_{name}", "0")
    try:
        from thyroscope.plugin.launch import launch
    except ImportError as error:
        raise ThyroscopeError(f'napari cannot start ({error}). Run: pip install "napari[pyqt6]"') from error
    launch(viewable, model, project, extended_focus)


def info(
    slide_path: Annotated[Path, Argument(metavar="SLIDE", help="The slide to describe.")],
    as_json: AsJson = False,
    check: Annotated[bool, Option("--check", help="Decode tiles of every level into a contact sheet.")] = False,
    output_path: Annotated[
        Path | None, Option("--out", help="Contact sheet PNG. Default: check-<fingerprint>.png.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Print a slide's metadata.

    Lists its format, dimensions, pixel size, pyramid levels and scan regions.

    \b
    Example:
      thyroscope info case.svs --check
    """
    from thyroscope.slides.slide import open_slide
    from thyroscope.workflows.info import check_slide_job, format_info

    if check or output_path:
        description, sheet_path = run_with_progress(check_slide_job(slide_path, output_path, overwrite=overwrite))
        print(f"Contact sheet: {sheet_path}", file=sys.stderr)
    else:
        with open_slide(slide_path) as slide:
            description = slide.describe()
    print(json.dumps(description) if as_json else format_info(description))
    if any(level["faults"] for level in description.get("check", [])):
        raise FileError(f"{slide_path} has tiles that cannot be decoded. Copy or scan it again.")


def tile(
    source: Annotated[Path, Argument(help="A cohort table, or a directory with one subdirectory per class.")],
    output_directory: Annotated[Path, Option("--out", help="Output dataset directory.")],
    classes: Classes = DEFAULT_CLASS_LIST,
    mpp: Mpp = None,
    model_mpp: Annotated[
        float | None, Option(help="Pixel size of the patches in µm. Default: the cohort's median.")
    ] = None,
    recipe: Annotated[str, Option(help="'default', or 'paper' for the threshold of Oh et al. (2025).")] = "default",
    patch_size: PatchSize = 256,
    bag_side: Annotated[int, Option(help="Bag width and height in patches.")] = 4,
    cutoff: Annotated[
        float | None, Option(help="A stained pixel's maximum gray level, as a fraction of the background.")
    ] = None,
    min_stained: Annotated[float | None, Option(help="Minimum fraction of stained pixels in a kept patch.")] = None,
    max_patches: MaxPatches = None,
    icc: Annotated[bool, Option(help="Convert slides that have an ICC color profile to sRGB.")] = True,
    drop_blood: Annotated[
        bool | None,
        Option("--drop-blood/--keep-blood", help="Drop patches of blood alone. Default: for a new dataset."),
    ] = None,
    detector: DetectorPath = None,
    device: Device = "auto",
    allow_coarse: AllowCoarse = False,
    alias_pairs: Annotated[
        list[str] | None,
        Option("--map", metavar="NAME=MEANING", help="Class or column alias, such as PTC=VI. Repeatable."),
    ] = None,
    aliases_path: AliasesPath = None,
    encoding: Encoding = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
) -> None:
    """Extract labeled patches and bags from a cohort.

    An interrupted run resumes. The exit code is 1 if any slide or patch is unreadable.

    \b
    Example:
      thyroscope tile cohort.csv --out dataset
    """
    from thyroscope.cohorts.aliases import parse_alias_pairs
    from thyroscope.preprocessing.config import TilingConfig
    from thyroscope.preprocessing.threshold import Threshold
    from thyroscope.workflows.tile import tile_job

    threshold = Threshold.from_recipe(recipe, cutoff, min_stained)
    tiling = TilingConfig(
        patch_size=patch_size,
        bag_side=bag_side,
        mpp=model_mpp,
        threshold=threshold,
        convert_to_srgb=icc,
        drops_blood=drop_blood,
    )
    job = tile_job(
        source,
        output_directory,
        tiling,
        classes,
        mpp=mpp,
        allow_coarse=allow_coarse,
        max_patches=max_patches,
        new_aliases=parse_alias_pairs(alias_pairs or []),
        aliases_path=aliases_path,
        encoding=encoding,
        detector=detector,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    dataset = run_with_progress(job)
    print(f"{output_directory}: {dataset.format_summary()}")
    if dataset.manifest.failed or dataset.slides["unread_patches"].any():
        raise typer.Exit(1)


def predict(
    slides: Annotated[list[Path], Argument(metavar="SLIDE...", help="Slides, directories or cohort tables.")],
    model: Annotated[Path, Option(help="Model directory.")],
    output_directory: Annotated[Path, Option("--out", help="Directory for the results and worklist.csv.")],
    mpp: Mpp = None,
    detector: DetectorPath = None,
    cells: Annotated[bool, Option(help="Detect cells. Without them, no slide is predicted negative.")] = True,
    ensemble: Annotated[bool, Option("--ensemble", help="Average the networks of a model with --folds.")] = False,
    device: Device = "auto",
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    allow_coarse: AllowCoarse = False,
    aliases_path: AliasesPath = None,
    encoding: Encoding = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
) -> None:
    """Classify slides and write a worklist.

    Saves the patch, bag and slide predictions of each slide. The worklist ranks specimens by risk score.

    \b
    Example:
      thyroscope predict slides/ --model model --out results
    """
    from thyroscope.cohorts.slide_list import list_slides
    from thyroscope.workflows.predict_all import predict_all_job

    slide_inputs = run_with_progress(list_slides(slides, mpp, aliases_path, encoding))
    job = predict_all_job(
        slide_inputs,
        model,
        output_directory,
        detector=detector,
        cells=cells,
        ensemble=ensemble,
        device=device,
        precision=precision,
        allow_coarse=allow_coarse,
        overwrite=overwrite,
        scheduler=scheduler,
    )
    run_for_each_slide(job)


def export(
    source: Annotated[Path, Argument(help="A result of predict or detect, a directory of them, a dataset or a model.")],
    output_format: Annotated[
        str,
        Option(
            "--to",
            help="geojson, csv, parquet, html, pdf, h5 or h5ad for results; h5 or h5ad for a dataset; wsinfer or model "
            "for a model.",
        ),
    ],
    output_path: Annotated[
        Path, Option("--out", help="Output file for one result and for h5ad; otherwise a directory.")
    ],
    pseudonymize: Annotated[
        bool, Option("--codes", help="Replace slide, patient and specimen names with pseudonyms.")
    ] = False,
    slide: Annotated[Path | None, Option(help="For html, pdf and h5: the slide, if it has moved.")] = None,
    model: Annotated[Path | None, Option(help="For a dataset: the model. For html: the model, if moved.")] = None,
    mpp: Annotated[float | None, Option(help="For wsinfer: the pixel size, if the model has none.")] = None,
    examples: Annotated[
        Path | None, Option(help="For model: include known examples from this dataset, with their pixels.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Export results, a dataset or a model.

    A result of predict or detect becomes GeoJSON for QuPath, CSV, Parquet or an HTML report, with its cells.
    Further tables are written beside the output file. A PDF is the case's report, with any signed diagnosis.
    h5 (for CLAM and TRIDENT) and h5ad (AnnData) hold patch embeddings. A model becomes a WSInfer model or a
    de-identified copy.

    \b
    Examples:
      thyroscope export results/case --to html --out case.html
      thyroscope export cells/case --to geojson --out case-cells.geojson
      thyroscope export results --to parquet --out tables
      thyroscope export dataset --to h5 --model model --out features
      thyroscope export model --to wsinfer --out wsinfer-model
    """
    from thyroscope.workflows.export import export_job

    job = export_job(
        source,
        output_format,
        output_path,
        pseudonymize=pseudonymize,
        slide_path=slide,
        model_path=model,
        mpp=mpp,
        examples_dataset=examples,
        device=device,
        overwrite=overwrite,
    )
    print(*run_with_progress(job), sep="\n")


def _has_display() -> bool:
    return sys.platform in ("win32", "darwin") or bool(os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY"))
