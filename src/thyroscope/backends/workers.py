"""Worker threads that feed a device."""

import threading
from collections.abc import Callable, Generator, Iterable
from functools import partial

import torch

from thyroscope.parallel import map_prefetched

# One thread computes a batch while the second copies the next and the third assembles the one after.
_CUDA_WORKER_COUNT = 3
_thread_count_lock = threading.Lock()


def map_on_device[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], device: torch.device, worker_count: int | None = None
) -> Generator[Output, None, None]:
    """Yield `function(item)` for each of `items` in order, computed on worker threads.

    Each worker has one CPU core and, on CUDA, its own stream. By default there is one worker per core on a CPU,
    three on CUDA and one on MPS.
    """
    default_count = {"cpu": get_torch_thread_count(), "cuda": _CUDA_WORKER_COUNT}.get(device.type, 1)
    return map_prefetched(function, items, worker_count or default_count, partial(initialize_worker, device))


def get_torch_thread_count() -> int:
    with _thread_count_lock:
        return torch.get_num_threads()


def initialize_worker(device: torch.device) -> None:
    """Give the calling thread one CPU core and, on CUDA, its own stream."""
    with _thread_count_lock:
        # set_num_threads also sets the default for new threads, so a temporary thread restores that default.
        restore = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restore.start()
        restore.join()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
