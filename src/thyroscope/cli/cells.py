"""The commands that detect cells and adapt the detector."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thyroscope.cli.console import run_for_each_slide, run_with_progress
from thyroscope.cli.options import AliasesPath, DetectorPath, Device, Encoding, Mpp, Overwrite
from thyroscope.defaults import DEFAULT_DETECTOR_STEP_COUNT


def detect(
    slides: Annotated[list[Path], Argument(metavar="SLIDE...", help="Slides, directories or cohort tables.")],
    output_directory: Annotated[Path, Option("--out", help="Directory for each slide's nuclei and cell groups.")],
    mpp: Mpp = None,
    detector: DetectorPath = None,
    device: Device = "auto",
    aliases_path: AliasesPath = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Count and measure nuclei and cell groups, and assess adequacy.

    No model is needed. The view and export commands take each slide's output directory.

    \b
    Example:
      thyroscope detect case.svs --out cells
    """
    from thyroscope.cohorts.slide_list import list_slides
    from thyroscope.workflows.detect import detect_all_job

    slide_inputs = run_with_progress(list_slides(slides, mpp, aliases_path, encoding))
    run_for_each_slide(
        detect_all_job(slide_inputs, output_directory, detector=detector, device=device, overwrite=overwrite)
    )


def train_detector(
    cohort: Annotated[Path, Argument(help="A cohort table, or a directory of slides with their annotation files.")],
    output_directory: Annotated[Path, Option("--out", help="Directory for the detector.")],
    mpp: Mpp = None,
    detector: Annotated[Path | None, Option(help="The detector to start from. Default: the shipped one.")] = None,
    step_count: Annotated[int, Option("--steps", help="Number of training steps.")] = DEFAULT_DETECTOR_STEP_COUNT,
    seed: Annotated[int, Option(help="Seed of the crops and the rendered tiles.")] = 0,
    device: Device = "auto",
    aliases_path: AliasesPath = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Fine-tune the cell detector on fields in which every nucleus is marked.

    Nuclei are points or small polygons, and fields are regions of class Field. A camera image without such a region is
    one field. The detect, tile and predict commands take the output as --detector.

    \b
    Example:
      thyroscope train-detector fields --out detector
    """
    from thyroscope.workflows.train_detector import train_detector_job

    job = train_detector_job(
        cohort,
        output_directory,
        mpp=mpp,
        detector=detector,
        step_count=step_count,
        seed=seed,
        aliases_path=aliases_path,
        encoding=encoding,
        device=device,
        overwrite=overwrite,
    )
    print(f"Detector saved at {run_with_progress(job)}.")
