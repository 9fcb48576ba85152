"""Usage: python with_tiatoolbox.py SLIDE TORCHSCRIPT OUT

Requires TIAToolbox 2.1.3, and prints the report that with_thyroscope.py describes.
"""

import json
import os
import sys
import time
from pathlib import Path


def main(slide_path, torchscript_path, output_directory):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch
    from tiatoolbox.models import IOPatchPredictorConfig, PatchPredictor
    from tiatoolbox.models.dataset import WSIPatchDataset
    from tiatoolbox.models.models_abc import ModelABC

    class Model(ModelABC):
        def __init__(self):
            super().__init__()
            self.network = torch.jit.load(torchscript_path).eval()

        def forward(self, images):
            return self.network(images).softmax(1)

        @staticmethod
        def postproc(probabilities):
            return probabilities.argmax(axis=-1)

        @staticmethod
        def infer_batch(model, batch_data, *, device="cpu"):
            with torch.inference_mode():
                return model(batch_data.float().div_(255).permute(0, 3, 1, 2).contiguous()).numpy()

    grid_options = {"patch_input_shape": (256, 256), "stride_shape": (256, 256)}
    resolution = {"units": "mpp", "resolution": 0.5}
    start_time = time.perf_counter()
    engine = PatchPredictor(Model(), batch_size=1, num_workers=0, verbose=False)
    config = IOPatchPredictorConfig(input_resolutions=[resolution], **grid_options)
    output_options = {"save_dir": output_directory, "output_type": "zarr", "return_probabilities": True}
    engine.run([slide_path], ioconfig=config, patch_mode=False, device="cpu", **output_options)
    seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    # Repeat the tissue detection step of `run`, to time it alone.
    dataset = WSIPatchDataset(input_img=slide_path, **grid_options, **resolution)
    detection_seconds = time.perf_counter() - start_time
    origins = dataset.inputs[:, 1::-1].tolist()
    print("\n" + json.dumps({"seconds": seconds, "detection_seconds": detection_seconds, "origins": origins}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
