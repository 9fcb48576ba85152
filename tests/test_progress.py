import pytest

from thyroscope.parallel import map_prefetched
from thyroscope.progress import EtaEstimator, Progress, run_job


def test_eta_uses_the_throughput_of_the_current_stage():
    times = iter([0, 10, 20, 80])
    estimator = EtaEstimator(lambda: next(times))
    steps = [Progress("a", 0, 100), Progress("a", 25, 100), Progress("b", 0, 11), Progress("b", 1, 11)]
    assert [estimator.describe(step) for step in steps] == ["", "30 s left", "", "10 min left"]


def test_job_is_closed_when_the_event_callback_raises():
    closed = []

    def create_job():
        try:
            yield Progress("a", 0, 1)
        finally:
            closed.append(True)

    job = create_job()
    with pytest.raises(ZeroDivisionError):
        run_job(job, lambda event: 1 / event.done)
    assert closed


def test_map_prefetched_preserves_order_and_bounds_prefetching():
    source = iter(range(1000))
    squares = map_prefetched(lambda number: number**2, source, worker_count=2)
    assert [next(squares) for _ in range(5)] == [0, 1, 4, 9, 16]
    squares.close()
    assert next(source) < 15
