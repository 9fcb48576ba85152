"""Export a model, run it on a slide with WSInfer, and compare WSInfer's probabilities with Thyroscope's."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

import thyroscope
from thyroscope.inference.engine import InferenceEngine

DRIVER_PATH = Path(__file__).parent / "drivers" / "with_wsinfer.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("slide", type=Path, help="the only slide in its directory, at the model's pixel size")
    parser.add_argument("wsinfer", help="the Python of an environment with wsinfer==0.6.1 and OpenSlide")
    options = parser.parse_args()
    model = thyroscope.load_model(options.model)
    with tempfile.TemporaryDirectory() as temporary_directory, thyroscope.open_slide(options.slide) as slide:
        torchscript_path, _ = thyroscope.export(model, "wsinfer", Path(temporary_directory, "model"), mpp=slide.mpp)
        output_directory = Path(temporary_directory, "out")
        command = [options.wsinfer, DRIVER_PATH, options.slide, torchscript_path, output_directory, "stock"]
        subprocess.run(command, check=True, capture_output=True)
        table = pd.read_csv(next(output_directory.glob("model-outputs-csv/*.csv")))
        # WSInfer pads with black, so only patches that lie entirely inside the slide are compared.
        patch_ends = table[["miny", "minx"]].to_numpy() + table[["height", "width"]].to_numpy()
        table = table[(patch_ends <= slide.shape).all(axis=1)]
        assert set(table["width"]) == {model.manifest.tiling.patch_size}, "WSInfer resampled the slide"
        patches = [slide.read(*box) for box in table[["miny", "minx", "height", "width"]].to_numpy().tolist()]
    engine = InferenceEngine(model.network, torch.device("cpu"), model.manifest.temperatures)
    expected = softmax(engine.predict_bags([patches]).patch_logits, axis=1)
    actual = table[[f"prob_{name}" for name in model.classes]].to_numpy()
    print(f"Patches: {len(patches)}. Maximum probability difference: {np.abs(actual - expected).max():.1e}.")


if __name__ == "__main__":
    main()
