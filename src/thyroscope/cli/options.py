"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thyroscope.classes import DEFAULT_CLASSES

DEFAULT_CLASS_LIST = ",".join(DEFAULT_CLASSES)

AllowCoarse = Annotated[
    bool, Option("--allow-coarse", help="Accept slides whose pixel size is over twice that of the patches.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Classes = Annotated[str, Option(help="Comma-separated class names, from least to most severe.")]
DatasetDirectory = Annotated[Path, Argument(help="A dataset directory from `thyroscope tile`.")]
DetectorPath = Annotated[
    Path | None, Option("--detector", help="A cell detector's directory, from `thyroscope train-detector`.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Encoding = Annotated[str | None, Option(help="Text encoding of the cohort table, such as cp1252. Default: UTF-8.")]
MaxPatches = Annotated[int | None, Option(help="Maximum number of patches per slide.")]
ModelDirectory = Annotated[Path, Argument(help="A model directory from `thyroscope train`.")]
Mpp = Annotated[
    float | None, Option(help="Pixel size in µm of the slides that record none, or of all slides if each records one.")
]
AliasesPath = Annotated[
    Path | None, Option("--names", help="File of class and column aliases. Default: beside the cohort.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output that was made from other inputs.")]
PatchSize = Annotated[int, Option(help="Patch width and height in pixels.")]
Scheduler = Annotated[str | None, Option(help="'local' for worker processes, or a Dask scheduler's address.")]
