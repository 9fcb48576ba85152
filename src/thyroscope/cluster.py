"""Distribute work items, such as the slides of a cohort, over a dask cluster."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from thyroscope.errors import FileError, ThyroscopeError, UsageError
from thyroscope.parallel import count_usable_cores

if TYPE_CHECKING:
    from distributed import Client
    from distributed.deploy.cluster import Cluster

type Scheduler = str | Cluster
"""`LOCAL_SCHEDULER`, a scheduler address, or a cluster object, which supplies its TLS credentials."""
LOCAL_SCHEDULER = "local"
_MAX_LOCAL_WORKERS = 8
_LOCAL_WORKER_VARIABLE = "THYROSCOPE_LOCAL_WORKER"
_BYTES_PER_WORKER = 2 * 10**9
_CONNECT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 1
_LOCAL_DASK_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.worker.profile.enabled": False,
}


def map_on_cluster[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], scheduler: Scheduler
) -> Generator[tuple[int, Output | FileError] | None, None, None]:
    """Call `function` on each of `items` on the workers of `scheduler`. An item is retried if its worker dies.

    Yields:
        (item index, output or `FileError`) in completion order, or None after each poll interval without a result.
    """
    from distributed import KilledWorker  # slow to import

    with _connect_client(scheduler, len(items)) as client:
        pending = {client.submit(function, item, pure=False): index for index, item in enumerate(items)}
        completed: SimpleQueue[Any] = SimpleQueue()
        for future in pending:
            future.add_done_callback(completed.put)
        while pending:
            try:
                future = completed.get(timeout=_POLL_INTERVAL_SECONDS)
                outcome = future.result()
            except Empty:
                yield None
                continue
            except FileError as error:
                outcome = error
            except KilledWorker:
                outcome = FileError("Every worker that processed it died, possibly out of memory.")
            except CancelledError:
                raise ThyroscopeError(f"Lost the connection to the scheduler {scheduler}. Rerun to resume.") from None
            yield pending.pop(future), outcome


def get_local_worker_index() -> int | None:
    """Return the index of the worker that is running this task if its scheduler is `LOCAL_SCHEDULER`, else None."""
    if _LOCAL_WORKER_VARIABLE not in os.environ:
        return None
    from distributed import get_worker

    try:
        return int(str(get_worker().name))
    except ValueError:  # The variable is also set in the process that runs the cluster.
        return None


@contextmanager
def _connect_client(scheduler: Scheduler, item_count: int) -> Iterator["Client"]:
    from distributed import Client

    with ExitStack() as stack:
        address = (
            stack.enter_context(_start_local_cluster(item_count))
            if str(scheduler).lower() == LOCAL_SCHEDULER
            else scheduler
        )
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot connect to a dask scheduler at '{scheduler}'. "
                f"Give its address, such as tcp://node:8786, or {LOCAL_SCHEDULER}."
            ) from error
        yield stack.enter_context(client)


@contextmanager
def _start_local_cluster(item_count: int) -> Iterator[Any]:
    """Start a local cluster. Workers execute any code they receive, so it uses loopback and temporary TLS keys."""
    import dask
    from distributed import LocalCluster
    from distributed.system import MEMORY_LIMIT

    worker_count = max(1, min(item_count, count_usable_cores(), _MAX_LOCAL_WORKERS, MEMORY_LIMIT // _BYTES_PER_WORKER))
    thread_variables = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), count_usable_cores() // worker_count
    )
    variables = thread_variables | {_LOCAL_WORKER_VARIABLE: 1}
    # dask would otherwise leave its workers' variables set in this process.
    original_environment = dict(os.environ)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    try:
        with (
            dask.config.set(_LOCAL_DASK_CONFIG | {"distributed.nanny.pre-spawn-environ": variables}),
            LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                memory_limit=None,
                security=True,
                silence_logs=logging.CRITICAL,
                **options,
            ) as cluster,
        ):
            yield cluster
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)
