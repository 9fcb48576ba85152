"""Build and run a float32 network in ncnn, whose Winograd convolution needs fewer multiplications than torch's."""

import ncnn
import numpy as np
from torch import nn

from thyroscope.arrays import Floats

_PARAM_FILE_MAGIC = 7767517
_FLOAT32_WEIGHT_TAG = bytes(4)


class NcnnGraph:
    """Add layers that follow the blob `input`, call `load`, and then `run` it from any threads, each on one core."""

    def __init__(self) -> None:
        self._layers: list[str] = []
        self._weights: list[bytes] = []
        self._blob_count = 0
        self._net = ncnn.Net()
        (self.input,) = self.add_layer("Input")

    def add_layer(self, layer_type: str, *inputs: str, output_count: int = 1, parameters: str = "") -> list[str]:
        """Append one line of ncnn's param format, and return the names of the layer's output blobs."""
        outputs = [f"blob{self._blob_count + index}" for index in range(output_count)]
        self._blob_count += output_count
        fields = layer_type, outputs[0], len(inputs), output_count, *inputs, *outputs, parameters
        self._layers.append(" ".join(map(str, fields)))
        return outputs

    def split_blob(self, blob: str, count: int) -> list[str]:
        """Return `count` references to `blob`, as each blob can have only one consumer."""
        return self.add_layer("Split", blob, output_count=count) if count > 1 else [blob]

    def add_convolution(self, blob: str, convolution: nn.Conv2d, parameters: str = "") -> str:
        """Add a padded 3 × 3 `convolution` with a bias, and a ReLU. `parameters` are appended to its own."""
        assert convolution.bias is not None
        weights, biases = (tensor.detach().contiguous().numpy() for tensor in (convolution.weight, convolution.bias))
        self._weights += [_FLOAT32_WEIGHT_TAG, weights.tobytes(), biases.tobytes()]
        parameters = f"0={len(weights)} 1=3 4=1 5=1 6={weights.size} 9=1 {parameters}"
        return self.add_layer("Convolution", blob, parameters=parameters)[0]

    def load(self, output: str) -> None:
        self._output = output
        # ncnn's default allocators reuse large blocks for small requests, which wastes memory.
        self._allocators = ncnn.PoolAllocator(), ncnn.PoolAllocator()
        for allocator in self._allocators:
            allocator.set_size_compare_ratio(0.5)
        options = self._net.opt
        options.num_threads = 1
        options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
        options.use_bf16_storage = options.use_vulkan_compute = False
        self._weights = [b"".join(self._weights)]  # ncnn keeps a pointer to this buffer.
        header = [str(_PARAM_FILE_MAGIC), f"{len(self._layers)} {self._blob_count}"]
        self._net.load_param_mem("\n".join([*header, *self._layers, ""]))
        self._net.load_model_mem(self._weights[0])

    def run(self, image: Floats) -> Floats:
        """Return the output for a contiguous (channels, height, width) float32 `image`."""
        extractor = self._net.create_extractor()
        extractor.set_blob_allocator(self._allocators[0])
        extractor.set_workspace_allocator(self._allocators[1])
        extractor.input(self.input, ncnn.Mat(image))
        status, output = extractor.extract(self._output)
        if status:
            raise MemoryError(f"ncnn failed with status {status}")
        return np.array(output)
