"""Measure `predict`, `tile` and `train` on one device, as ratios to baselines in the same run.

Prediction is compared with a tuned DataLoader. With --peers, it is compared with tuned WSInfer on the CPU.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import thyroscope
from benchmarks.baselines import OpenSlidePatches, predict_with_dataloader, train_with_dataloader
from benchmarks.inputs import TILE_SIZE, create_untrained_model, export_for_peers
from benchmarks.mosaics import PatchLibrary, crop_patches, render_patches, write_mosaic
from benchmarks.profiling import profile_command
from thyroscope.backends.device import select_device
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.datasets.dataset import Dataset
from thyroscope.host_memory import prefer_huge_pages
from thyroscope.models.config import Architecture, TrainConfig
from thyroscope.models.model import Model
from thyroscope.parallel import count_usable_cores
from thyroscope.progress import Progress, run_job
from thyroscope.workflows.predict_all import predict_all_job
from thyroscope.workflows.train import train_job

DRIVERS_DIRECTORY = Path(__file__).parent / "drivers"
WARMUP_STEP_COUNT = 3
# In patches.
GPU_SLIDE_SIDE, CPU_SLIDE_SIDE = 320, 60
GPU_COHORT_SIDE, CPU_COHORT_SIDE = 184, 24
SERIES_SLIDE_COUNT = 4


def measure_throughput(batch_sizes: Iterator[float], max_seconds: float) -> float:
    """Return the patches per second of a loop that yields the size of each batch after processing it."""
    for _ in range(WARMUP_STEP_COUNT):
        next(batch_sizes)
    start_time, patch_count = time.perf_counter(), 0.0
    for batch_size in batch_sizes:
        patch_count += batch_size
        if time.perf_counter() > start_time + max_seconds:
            break
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return patch_count / (time.perf_counter() - start_time)


def print_rate(title: str, rate: float, baseline: float | None = None, note: str = "") -> None:
    print(f"{title}: {rate:,.1f} patches/s" + (f", {rate / baseline:.2f} ×" if baseline else "") + note, flush=True)


def compare_with_dataloader(directory: Path, library: PatchLibrary, model: Model, device: str, seconds: float) -> None:
    """Time a series of slides of cells. Each slide's time runs from the previous result to its own."""
    torch_device = run_job(select_device(device)).torch
    side = CPU_SLIDE_SIDE // 3 if torch_device.type == "cpu" else GPU_SLIDE_SIDE
    paths = [write_mosaic(directory / f"{seed}.svs", library, 0, side, seed) for seed in range(SERIES_SLIDE_COUNT)]
    patches = OpenSlidePatches(paths[0], [(TILE_SIZE * x, TILE_SIZE * y) for y, x in np.ndindex(side, side)])
    baseline = measure_throughput(predict_with_dataloader(patches, model.network, torch_device), seconds)
    print_rate("Tuned DataLoader", baseline)
    for title, has_cells, slide_count in (("predict --no-cells", False, len(paths)), ("predict", True, 1)):
        slides = [SlideInput(path, None) for path in paths[:slide_count]]
        start_time = time.perf_counter()
        for event in predict_all_job(slides, model, directory / title, cells=has_cells, device=device):
            if isinstance(event, Progress) and event.partial:
                rate, start_time = side**2 / (time.perf_counter() - start_time), time.perf_counter()
                print_rate(f"{title}, {event.stage}", rate, baseline, f" ({len(event.partial.nuclei):,} nuclei)")


def compare_with_wsinfer(directory: Path, libraries: dict[str, PatchLibrary], model: Model, peers: Path) -> None:
    """Time each tool in its own process, from after its imports to its result files."""
    model.save(directory / "model")
    commands = {
        "wsinfer": (peers / "wsinfer" / "bin" / "python", export_for_peers(model, directory), "tuned"),
        "thyroscope": (Path(sys.executable), directory / "model", "auto"),
    }
    for name, library in libraries.items():
        for blood_fraction in (0.8, 0):
            case_directory = directory / f"{name}-{blood_fraction}"
            path = write_mosaic(case_directory / "slides" / "smear.svs", library, blood_fraction, CPU_SLIDE_SIDE)
            baseline = None
            for tool, (python, model_path, preset) in commands.items():
                script = DRIVERS_DIRECTORY / f"with_{tool}.py"
                profile = profile_command([python, script, path, model_path, case_directory / tool, preset])
                report = json.loads(profile.stdout.splitlines()[-1])
                rate, note = CPU_SLIDE_SIDE**2 / report["seconds"], f" ({len(report['origins'])} classified"
                title = f"{name}, {blood_fraction:.0%} blood, {tool}"
                print_rate(title, rate, baseline, f"{note}, {profile.peak_rss / 1e9:.2f} GB)")
                baseline = rate


def train_with_thyroscope(dataset: Dataset, model_path: Path, device: str) -> Iterator[float]:
    """Yield the mean batch size after each step of the first epoch. Half of the patches are in the test set."""
    config = TrainConfig(architecture=Architecture(arch="tcs-cnn"), epochs=1)
    for event in train_job(dataset, model_path, config, device=device):
        if isinstance(event, Progress) and event.stage.startswith("Training on"):
            if event.partial or event.done == event.total:
                return
            yield len(dataset.patches) / 2 / event.total


def time_tiling_and_training(directory: Path, library: PatchLibrary, device: str, seconds: float) -> None:
    torch_device = run_job(select_device(device)).torch
    lines = ["slide,patient,label,fold"]
    for index in range(4):
        side = CPU_COHORT_SIDE if torch_device.type == "cpu" else GPU_COHORT_SIDE
        write_mosaic(directory / f"cohort-{index}.svs", library, 0, side, index)
        lines.append(f"cohort-{index}.svs,P{index},{['II', 'VI'][index % 2]},{'test' * (index > 1)}")
    (directory / "cohort.csv").write_text("\n".join(lines))
    start_time = time.perf_counter()
    dataset = thyroscope.tile(directory / "cohort.csv", directory / "dataset", classes="II,VI", device=device)
    print_rate("tile", len(dataset.patches) / (time.perf_counter() - start_time))
    baseline = measure_throughput(train_with_dataloader(dataset, torch_device), seconds)
    print_rate("Plain training loop", baseline)
    print_rate(
        "train", measure_throughput(train_with_thyroscope(dataset, directory / "trained", device), seconds), baseline
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--fields", type=Path, help="the thyroid fields of benchmarks.cells. Default: rendered patches")
    parser.add_argument("--model", type=Path, help="a model for 0.5 µm/px. Default: the default network, untrained")
    parser.add_argument("--peers", type=Path, help="the directory that install_peers.sh created")
    parser.add_argument("--seconds", type=float, default=10, help="the maximum time for which a loop is measured")
    parser.add_argument("--parts", nargs="+", choices=["predict", "train"], default=["predict", "train"])
    options = parser.parse_args()
    prefer_huge_pages()  # So that the baselines benefit too.
    print(f"{run_job(select_device(options.device)).name}, {count_usable_cores()} cores, torch {torch.__version__}")
    model = thyroscope.load_model(options.model) if options.model else create_untrained_model()
    libraries = {"rendered": render_patches()} | ({"real": crop_patches(options.fields)} if options.fields else {})
    library = libraries.get("real", libraries["rendered"])
    with tempfile.TemporaryDirectory() as name:
        if "predict" in options.parts and options.peers:
            compare_with_wsinfer(Path(name), libraries, model, options.peers)
        elif "predict" in options.parts:
            compare_with_dataloader(Path(name), library, model, options.device, options.seconds)
        if "train" in options.parts:
            time_tiling_and_training(Path(name), library, options.device, options.seconds)


if __name__ == "__main__":
    main()
