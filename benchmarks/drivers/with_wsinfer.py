"""Usage: python with_wsinfer.py SLIDE TORCHSCRIPT OUT stock|tuned

Requires WSInfer 0.6.1 and a config.json next to TORCHSCRIPT, and prints the report that with_thyroscope.py describes.
It calls the steps of `wsinfer run` directly, because importing that command downloads a model registry. Both presets
keep small objects, without which WSInfer skips most of a smear.
"""

import json
import os
import sys
import time
from pathlib import Path

import pandas as pd

# The slide backend, batch size and worker count of each preset.
PRESETS = {"stock": ("openslide", 32, 2), "tuned": ("tiffslide", 2, 0)}


def main(slide_path, torchscript_path, output_directory, preset):
    os.environ.update(HF_HUB_OFFLINE="1", WSINFER_FORCE_CPU="1")
    backend, batch_size, worker_count = PRESETS[preset]
    import wsinfer.wsi

    # The modules below bind the backend when they are imported.
    wsinfer.wsi.set_backend(backend)
    from wsinfer.modellib.models import LocalModelTorchScript
    from wsinfer.modellib.run_inference import run_inference
    from wsinfer.patchlib import segment_and_patch_directory_of_slides
    from wsinfer.write_geojson import write_geojsons
    from wsinfer_zoo.client import ModelConfiguration

    start_time = time.perf_counter()
    output_directory.mkdir()
    config = json.loads(Path(torchscript_path).with_name("config.json").read_text())
    model = LocalModelTorchScript(config=ModelConfiguration.from_dict(config), model_path=torchscript_path)
    patch_options = {"patch_size_px": config["patch_size_pixels"], "patch_spacing_um_px": config["spacing_um_px"]}
    segment_and_patch_directory_of_slides(
        slide_path.parent, output_directory, **patch_options, median_filter_size=3, min_object_size_um2=0
    )
    detection_seconds = time.perf_counter() - start_time
    run_inference(
        slide_path.parent, output_directory, model, batch_size=batch_size, num_workers=worker_count, speedup=True
    )
    table_path = output_directory / "model-outputs-csv" / f"{slide_path.stem}.csv"
    write_geojsons([table_path], output_directory, 1)
    seconds = time.perf_counter() - start_time
    origins = pd.read_csv(table_path)[["miny", "minx"]].values.tolist()
    print("\n" + json.dumps({"seconds": seconds, "detection_seconds": detection_seconds, "origins": origins}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4])
