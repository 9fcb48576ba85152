"""Usage: python with_lazyslide.py SLIDE TORCHSCRIPT OUT

Requires LazySlide 0.13.0, and prints the report that with_thyroscope.py describes. The settings are tuned: with its
defaults, LazySlide detects no patch on a sparse smear.
"""

import json
import os
import sys
import time
from pathlib import Path


def main(slide_path, torchscript_path, output_directory):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import lazyslide
    import torch
    from lazyslide_models.base import TilePredictionModel
    from torchvision.transforms import ToTensor

    class Model(TilePredictionModel):
        columns = tuple(json.loads(torchscript_path.with_name("config.json").read_text())["class_names"])

        def __init__(self):
            self.model = torch.jit.load(torchscript_path).eval()

        def get_transform(self):
            return ToTensor()

        def predict(self, image):
            return dict(zip(self.columns, self.model(image).softmax(1).numpy().T, strict=True))

    def detect_tissue():
        wsi = lazyslide.open_wsi(slide_path, store=str(output_directory / "smear.zarr"), reader="openslide")
        lazyslide.pp.find_tissues(wsi, filter_artifacts=False, to_hsv=True, threshold=None, min_tissue_area=0)
        lazyslide.pp.tile_tissues(wsi, 256, mpp=0.5, edge=True, background_filter=False)
        return wsi

    output_directory.mkdir()
    detect_tissue()  # Warm-up, because LazySlide imports its dependencies on first use.
    start_time = time.perf_counter()
    wsi = detect_tissue()
    detection_seconds = time.perf_counter() - start_time
    lazyslide.tl.tile_prediction(wsi, Model(), batch_size=1, num_workers=0, device="cpu", pbar=False)
    wsi.write()
    seconds = time.perf_counter() - start_time
    origins = wsi["tiles"].bounds[["miny", "minx"]].values.tolist()
    print("\n" + json.dumps({"seconds": seconds, "detection_seconds": detection_seconds, "origins": origins}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
