"""Measure the time and peak memory of each command on small and large inputs. Inputs are kept in OUT for reuse."""

import argparse
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tifffile

import thyroscope
from benchmarks.inputs import create_untrained_model, write_repeating_slide
from benchmarks.mosaics import build_pattern, render_patches, write_mosaic
from benchmarks.profiling import profile_command
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import create_background, draw_spots, write_cohort, write_svs, write_tiff

SMALL_PATCH_OPTIONS = ("--patch-size", "32", "--classes", "II,VI")
NARROW_NETWORK_OPTIONS = ("--epochs", "1", "--widths", "8,16")


def time_command(title: str, *arguments: str | Path, output_path: Path | None = None) -> None:
    """Run `thyroscope` with `arguments`, and print its time and memory. `output_path` (--out) is deleted first."""
    if output_path:
        if output_path.is_dir():
            shutil.rmtree(output_path, ignore_errors=True)
        else:
            output_path.unlink(missing_ok=True)
        arguments += ("--out", output_path)
    profile = profile_command([sys.executable, "-m", "thyroscope", *arguments])
    memory = f"{profile.peak_rss / 1e9:.2f} GB ({profile.peak_private_rss / 1e9:.2f} without mapped files)"
    last_line = profile.stdout.strip().splitlines()[-1][-110:]
    print(f"{title}: {profile.seconds:.2f} s, {memory}. {last_line}", flush=True)


def ensure_input(path: Path, write: Callable[[Path], object]) -> Path:
    """Call `write(path)` unless `path` exists, and return `path`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    return path


def ensure_cohort(directory: Path, slide_count: int) -> Path:
    """Return the table of a two-class cohort of small slides in `directory`, which is written if necessary."""
    return ensure_input(directory / "cohort.csv", lambda path: write_cohort(path.parent, slide_count // 2))


def benchmark_slide_sizes(directory: Path, model_path: Path) -> None:
    time_command("--help", "--help")
    results_path = directory / "results"
    for name, (height, width) in {"typical": (32_768, 61_440), "huge": (100_000, 200_000)}.items():
        # Cells and blood cover about 5% of the slide.
        path = ensure_input(
            directory / name / "a.svs", partial(write_repeating_slide, height=height, width=width, grid_size=8)
        )
        time_command(f"{name} slide, info", "info", path)
        time_command(f"{name} slide, detect", "detect", path, output_path=directory / "cells")
        time_command(f"{name} slide, predict", "predict", path, "--model", model_path, output_path=results_path)
        for file_format in ("csv", "geojson", "html"):
            arguments = "export", results_path / "a", "--to", file_format, "--overwrite"
            time_command(f"{name} slide, export {file_format}", *arguments, output_path=directory / f"a.{file_format}")
        table_path = directory / name / "cohort.csv"
        table_path.write_text("slide,patient,label\na.svs,P,II")
        time_command(f"{name} slide, tile", "tile", table_path, output_path=directory / "dataset")


def benchmark_formats(directory: Path, model_path: Path) -> None:
    """Predict one image of 1,600 patches, four fifths of them blood, stored in several formats."""
    pixels = np.tile(build_pattern(render_patches(), 0.8), (2, 2, 1))
    jpeg_options = {"compression": "jpeg", "tile": (256, 256)}

    def write_scan(path: Path, mpp: float) -> None:
        write_tiff(path, cv2.resize(pixels, None, fx=0.5 / mpp, fy=0.5 / mpp), mpp, (4, 16), **jpeg_options)

    def write_planes(path: Path) -> None:
        planes = np.stack([cv2.blur(pixels, (size, size)) for size in (7, 3, 1, 3, 7)])
        metadata = {"axes": "ZYXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        tifffile.imwrite(path, planes, photometric="rgb", ome=True, metadata=metadata, **jpeg_options)

    writers = {
        "256-px-tiles.tif": partial(write_scan, mpp=0.5),
        "240-px-tiles.svs": lambda path: write_svs(path, pixels, "|MPP = 0.499"),
        "no-pyramid.tif": lambda path: write_tiff(path, pixels, **jpeg_options),
        "0.25-mpp.tif": partial(write_scan, mpp=0.25),
        "0.274-mpp.tif": partial(write_scan, mpp=0.274),
        "five-planes.tif": write_planes,
        "jpeg2000.vsi": lambda path: write_vsi(path, Stack([pixels], codec="jpeg2000", tile_size=512, level_count=5)),
    }
    for name, write in writers.items():
        path = ensure_input(directory / name, write)
        options = "--model", model_path, *(["--mpp", "0.5"] if path.suffix == ".vsi" else [])
        time_command(f"{name}, predict", "predict", path, *options, output_path=directory / "results")


def benchmark_cohort_sizes(directory: Path) -> None:
    dataset_path = directory / "dataset"
    model_path = directory / "model"
    for slide_count in (100, 1000):
        table_path = ensure_cohort(directory / str(slide_count), slide_count)
        prefix = f"{slide_count} slides"
        time_command(f"{prefix}, tile", "tile", table_path, *SMALL_PATCH_OPTIONS, output_path=dataset_path)
        time_command(f"{prefix}, train", "train", dataset_path, *NARROW_NETWORK_OPTIONS, output_path=model_path)
        time_command(f"{prefix}, evaluate", "evaluate", model_path, dataset_path, output_path=directory / "report")
        time_command(f"{prefix}, compare", "compare", model_path, model_path, dataset_path)
        time_command(f"{prefix}, review", "review", model_path, dataset_path)
        for options in ([], ["--scheduler", "local"]):
            title = " ".join([f"{prefix}, predict", *options])
            time_command(
                title, "predict", table_path, "--model", model_path, *options, output_path=directory / "results"
            )


def benchmark_pretrained_encoder(directory: Path) -> None:
    dataset_path = directory / "10" / "dataset"
    model_path = directory / "model"
    thyroscope.tile(ensure_cohort(directory / "10", slide_count=10), dataset_path)
    path = write_mosaic(directory / "mosaic.svs", render_patches(), 0.8, 40)
    for name in ("resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"):
        options = "--encoder", name, "--epochs", "1"
        time_command(f"{name}, train", "train", dataset_path, *options, output_path=model_path)
        time_command(f"{name}, predict", "predict", path, "--model", model_path, output_path=directory / "results")


def write_dense_slide(path: Path, label: str, seed: int) -> None:
    """Write a slide of 100 × 100 identical 32 px patches of the class `label`."""
    noise = np.random.default_rng(seed).integers(9, dtype=np.uint8, size=(32, 32, 3))
    patch = draw_spots(create_background(32, 32), {(0, 0): label}) + noise
    tifffile.imwrite(path, np.tile(patch, (100, 100, 1)), tile=(256, 256), compression="zstd")


def benchmark_patch_counts(directory: Path) -> None:
    """Tile and train on up to a million patches. They are 32 px and the network is narrow, so two cores suffice."""
    table_path = directory / "many" / "cohort.csv"
    dataset_path = directory / "many-dataset"
    for slide_count in (10, 100):
        lines = ["slide,patient,label"]
        for index in range(slide_count):
            label = ["II", "VI"][index % 2]
            ensure_input(table_path.with_name(f"{index}.tif"), partial(write_dense_slide, label=label, seed=index))
            lines.append(f"{index}.tif,P{index},{label}")
        table_path.write_text("\n".join(lines))
        prefix = f"{slide_count * 10_000:,} patches"
        time_command(f"{prefix}, tile", "tile", table_path, *SMALL_PATCH_OPTIONS, output_path=dataset_path)
        print(f"{prefix}: {sum(path.is_file() for path in dataset_path.rglob('*'))} files")
        time_command(
            f"{prefix}, train", "train", dataset_path, *NARROW_NETWORK_OPTIONS, output_path=directory / "model"
        )


def main() -> None:
    benchmarks = {
        "slides": lambda: benchmark_slide_sizes(directory, model_path),
        "formats": lambda: benchmark_formats(directory, model_path),
        "cohorts": lambda: benchmark_cohort_sizes(directory),
        "encoder": lambda: benchmark_pretrained_encoder(directory),
        "million": lambda: benchmark_patch_counts(directory),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--model", type=Path, help="a model for 0.5 µm/px. Default: the default network, untrained")
    parser.add_argument("--parts", nargs="+", choices=benchmarks, default=benchmarks)
    options = parser.parse_args()
    directory: Path = options.output_directory
    model_path: Path = options.model or ensure_input(directory / "untrained", create_untrained_model().save)
    for name in options.parts:
        benchmarks[name]()


if __name__ == "__main__":
    main()
