"""An ordered, prefetching thread pool map with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

# Decoding threads contend for the GIL, and each holds a few bags in memory.
MAX_READERS = 16
_PENDING_ITEMS_PER_WORKER = 3


def count_usable_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


def get_reader_count() -> int:
    """Return the number of threads to use for decoding slides."""
    return min(count_usable_cores(), MAX_READERS)


def map_prefetched[Item, Output](
    function: Callable[[Item], Output],
    items: Iterable[Item],
    worker_count: int,
    thread_initializer: Callable[[], None] | None = None,
) -> Generator[Output, None, None]:
    """Yield `function(item)` for each of `items` in order, computing a few items ahead in threads.

    Closing the generator cancels the queued calls and waits for the running ones.

    Args:
        function: Must be thread-safe.
        items: Consumed lazily.
        worker_count: The number of threads.
        thread_initializer: Called once in each thread.
    """
    pool = ThreadPoolExecutor(worker_count, thread_name_prefix="thyroscope", initializer=thread_initializer)
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) > _PENDING_ITEMS_PER_WORKER * worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
