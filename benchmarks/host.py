"""Measure the host's work per patch in `predict` with a GPU's batches, and how much of it holds the GIL.

It needs no GPU: whatever would run on the device is computed once for each input shape and then replayed. Python's
sampling profiler must be allowed to attach to this process.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import thyroscope
from benchmarks.inputs import create_untrained_model
from benchmarks.mosaics import render_patches, write_mosaic
from thyroscope.backends import factory, profile
from thyroscope.backends.batch_kernel import BatchKernel
from thyroscope.inference.detector import CellDetector
from thyroscope.inference.heads import CalibratedHeads

SLIDE_SIDE = 80
SAMPLING_SECONDS = 15
PRINTED_FUNCTION_COUNT = 12


def replay_outputs(owner: type, method_name: str) -> None:
    """Make a method return its first output for each class, function and shape of its first argument."""
    method, outputs = getattr(owner, method_name), {}

    def replay(self: Any, inputs: Any, *others: Any) -> Any:
        function = getattr(self, "_function", None)
        key = getattr(getattr(function, "func", function), "__name__", None), inputs.shape
        if key not in outputs:
            outputs[key] = method(self, inputs, *others)
        return outputs[key]

    setattr(owner, method_name, replay)


def sample_gil(run: Callable[[], object], output_path: Path) -> Counter[str]:
    """Repeat `run`, and return the fraction of the time for which each function held the GIL."""
    options = "--mode", "gil", "--all-threads", "--collapsed", "-r", "500", "-d", str(SAMPLING_SECONDS)
    command = [sys.executable, "-m", "profiling.sampling", "attach", *options, "-o", output_path, str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as profiler:
        while profiler.poll() is None:
            run()
        sample_count = int(re.findall(r"Captured ([\d,]+) samples", profiler.communicate()[0])[0].replace(",", ""))
    fractions: Counter[str] = Counter()
    for line in output_path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        fractions[stack.rpartition(";")[2].rpartition(":")[0]] += int(count) / sample_count
    return fractions


def main() -> None:
    # The pipeline has one worker, and the profiler has another core.
    profile.CPU_PROFILE = profile.GPU_PROFILE
    profile.get_torch_thread_count = lambda: 1
    factory.find_spec = lambda name: None  # Preparing ncnn is no part of the work for a GPU.
    replay_outputs(BatchKernel, "__call__")
    replay_outputs(CellDetector, "detect")
    replay_outputs(CalibratedHeads, "predict_bags")
    model = create_untrained_model()
    with tempfile.TemporaryDirectory() as name:
        path = write_mosaic(Path(name, "a.svs"), render_patches(), 0, SLIDE_SIDE)
        for has_cells in (False, True):
            predict = partial(thyroscope.predict, path, model, cells=has_cells, device="cpu")
            nucleus_count = len(predict().nuclei)
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            predict()
            scale = 1e6 / SLIDE_SIDE**2
            microseconds = scale * (time.perf_counter() - start_time)
            cpu_microseconds = scale * (time.process_time() - start_cpu_time)
            fractions = sample_gil(predict, Path(name, "stacks.txt"))
            print(
                f"{nucleus_count / SLIDE_SIDE**2:.0f} nuclei per patch: {cpu_microseconds:.0f} µs of CPU time each, "
                f"of which {microseconds * fractions.total():.1f} µs hold the GIL"
            )
            for function, fraction in fractions.most_common(PRINTED_FUNCTION_COUNT):
                print(f"  {microseconds * fraction:.1f} µs in {function}")


if __name__ == "__main__":
    main()
