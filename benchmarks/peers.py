"""Time `predict` on the CPU against its peers, on the same slide and network. Run it on an idle machine."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

import thyroscope
from benchmarks.inputs import MPP, export_for_peers, write_smear
from benchmarks.profiling import profile_command
from thyroscope.arrays import Indices
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.pipeline import load_pipeline
from thyroscope.models.model import Model
from thyroscope.models.network import convert_to_images
from thyroscope.preprocessing.tiler import SlideTiler

DRIVERS_DIRECTORY = Path(__file__).parent / "drivers"
PATCH_SIZE = 256
SMALL_GROUP_RADIUS = 64
# By display name: the name of the driver and its environment, and the driver's extra arguments.
PEERS = {
    "WSInfer, stock": ("wsinfer", ["stock"]),
    "WSInfer, tuned": ("wsinfer", ["tuned"]),
    "LazySlide": ("lazyslide", []),
    "TIAToolbox": ("tiatoolbox", []),
}


class Tool(NamedTuple):
    python: Path
    driver: str
    model_path: Path
    arguments: list[str]


def measure_driver(command: Sequence[str | Path], groups: Indices) -> dict[str, float]:
    """Run a driver, and return its speed, its memory and its recall of `groups`, the discs of `write_smear`."""
    profile = profile_command(command)
    report = json.loads(profile.stdout.splitlines()[-1])
    if prefilter := report.get("prefilter"):
        print(f"Prefilter alone: {prefilter['seconds']:.2f} s, {prefilter['candidates']} candidates", file=sys.stderr)
    origins = np.array(report["origins"])
    offsets = groups[:, None, :2] - origins
    is_detected = ((offsets >= 0) & (offsets < PATCH_SIZE)).all(axis=2).any(axis=1)
    is_small = groups[:, 2] < SMALL_GROUP_RADIUS
    return {
        "patches": len(origins),
        "patches/s": len(origins) / report["seconds"],
        "whole process, s": profile.seconds,
        "tissue detection, s": report["detection_seconds"],
        "peak GB": profile.peak_rss / 1e9,
        f"% of {len(groups)} groups": 100 * is_detected.mean(),
        f"% of {is_small.sum()} small": 100 * is_detected[is_small].mean(),
    }


def compare_with_pytorch(slide_path: Path, model: Model) -> None:
    """Print the engine's throughput on patches in memory, and how its predictions differ from eager fp32 PyTorch."""
    network = model.network
    temperatures = model.manifest.temperatures
    with thyroscope.open_slide(slide_path) as slide:
        tiler = SlideTiler(slide, model.manifest.tiling)
        engine = InferenceEngine(network, torch.device("cpu"), temperatures, precision="auto", int8=model.int8)
        pipeline = load_pipeline(None, "cpu")
        engine = engine.validate_precision(lambda: pipeline.sample_patches(tiler))
        batches = list(pipeline.map_batches(lambda batch: batch.pixels, tiler, tiler.iterate_origins()))
    start_time = time.perf_counter()
    bags = ([pixels] for pixels in batches if pixels)
    logits = np.concatenate([predictions.patch_logits for predictions in engine.map(engine.predict_bags, bags)])
    actual = softmax(logits, axis=1)
    print(f"Network alone, in {engine.precision}: {len(actual) / (time.perf_counter() - start_time):.1f} patches/s")
    with torch.no_grad():
        features = [
            network.backbone(convert_to_images(torch.tensor(patch[None]))) for pixels in batches for patch in pixels
        ]
        expected = (network.patch_head(network.dense(torch.cat(features))) / temperatures.patch).softmax(dim=1).numpy()
    match_count = (actual.argmax(axis=1) == expected.argmax(axis=1)).sum()
    print(f"Same class as fp32 PyTorch: {match_count} of {len(expected)}.")
    print(f"Maximum probability difference: {abs(actual - expected).max():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fields", type=Path, help="a directory of cytology JPEGs, each at least 960 × 960 px")
    parser.add_argument("model", type=Path, help=f"a model with the default architecture, trained at {MPP} µm/px")
    parser.add_argument("--peers", type=Path, help="the directory that install_peers.sh created")
    parser.add_argument("--size", type=int, nargs=2, default=(16384, 24576), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    model = thyroscope.load_model(options.model)
    # The peers classify blood too. Thyroscope's time still includes its cell detection, which they lack.
    tiling = model.manifest.tiling.model_copy(update={"drops_blood": False})
    model = replace(model, manifest=model.manifest.model_copy(update={"tiling": tiling}))
    height, width = options.size
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        slide_path = directory / "slides" / "smear.svs"
        slide_path.parent.mkdir()
        groups = write_smear(slide_path, sorted(options.fields.glob("*.jpg")), height, width, options.seed)
        model_path = directory / "model"
        model.save(model_path)
        torchscript_path = export_for_peers(model, directory)
        tools = {
            f"Thyroscope, {precision}": Tool(Path(sys.executable), "thyroscope", model_path, [precision])
            for precision in ("auto", "fp32")
        }
        for name, (driver, arguments) in PEERS.items() if options.peers else ():
            tools[name] = Tool(options.peers / driver / "bin" / "python", driver, torchscript_path, arguments)
        rows = []
        for index, (name, tool) in enumerate([*tools.items()] * options.repeats):
            script = DRIVERS_DIRECTORY / f"with_{tool.driver}.py"
            command = [tool.python, script, slide_path, tool.model_path, directory / f"out-{index}", *tool.arguments]
            rows.append({"tool": name, **measure_driver(command, groups)})
            print(rows[-1], file=sys.stderr)
        medians = pd.DataFrame(rows).groupby("tool", sort=False).median()
        medians["Thyroscope speedup"] = medians["patches/s"].iloc[0] / medians["patches/s"]
        print(medians.round(2).to_string(), flush=True)
        compare_with_pytorch(slide_path, model)


if __name__ == "__main__":
    main()
