import logging
import shutil
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import LocalCluster

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.cluster import get_local_worker_index, map_on_cluster
from thyroscope.cohorts.slide_list import list_slides
from thyroscope.datasets import extraction
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.predict_all import predict_all_job
from thyroscope.workflows.tile import tile_job


@pytest.mark.slow
def test_killing_a_worker_mid_slide_matches_single_process_results(model, cohort, tmp_path):
    slides = shutil.copytree(cohort.parent, tmp_path / "slides")
    write_tiff(slides / "again" / "slide-1.tif", draw_spots(create_background(64, 64), {(1, 1): "II"}))
    write_tiff(
        slides / "a-long.tif",
        np.tile(draw_spots(create_background(PATCH_SIZE, PATCH_SIZE), {(0, 0): "VI"}), (60, 60, 1)),
    )
    (slides / "empty.svs").touch()
    problems = thyroscope.predict_all(slides, model, tmp_path / "local")
    killed = []
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", silence_logs=logging.CRITICAL, **options
    ) as cluster:

        def kill_worker_on_long_slide(event):
            for worker in [] if killed else [psutil.Process(item.pid) for item in cluster.workers.values()]:
                if any(file.path.endswith("a-long.tif") for file in worker.open_files()):
                    killed.append(worker)
                    worker.kill()

        job = predict_all_job(
            run_job(list_slides([slides], None)), model, tmp_path / "distributed", scheduler=cluster.scheduler_address
        )
        assert run_job(job, kill_worker_on_long_slide) == problems
        with cluster.get_client() as client:
            model_load_counts = client.run(
                lambda: __import__("thyroscope.workflows.predict_all", fromlist="_")._load_predictor.cache_info().misses
            )
    assert (len(killed), len(problems), max(model_load_counts.values())) == (1, 1, 1)
    names = sorted(directory.name for directory in (tmp_path / "local").glob("*/"))
    assert (len(names), sorted(directory.name for directory in (tmp_path / "distributed").glob("*/"))) == (12, names)
    for name in names:
        local, distributed = (thyroscope.load_result(tmp_path / mode / name) for mode in ("local", "distributed"))
        pd.testing.assert_frame_equal(local.patches, distributed.patches, check_exact=True)
        assert local.manifest.model_dump(exclude={"folder"}) == distributed.manifest.model_dump(exclude={"folder"})
    assert len({(tmp_path / mode / "worklist.csv").read_bytes() for mode in ("local", "distributed")}) == 1


def test_local_workers_match_single_process_tiling_and_bind_to_loopback(cohort, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "_MAX_SMALL_SLIDE_AREA", 0)
    addresses = set()
    killed = []

    def inspect_and_kill_worker(event):
        if event.stage == "Tiling" and event.done and not killed:
            processes = [psutil.Process(), *psutil.Process().children()]
            listeners = [
                (item, connection.laddr.ip)
                for item in processes
                for connection in item.net_connections()
                if connection.status == "LISTEN"
            ]
            addresses.update(address for _, address in listeners)
            killed.append(listeners[-1][0])
            assert killed[0] != processes[0]
            killed[0].kill()

    distributed = run_job(
        tile_job(cohort, tmp_path, TilingConfig(patch_size=PATCH_SIZE), "II,VI", scheduler="local"),
        inspect_and_kill_worker,
    )
    assert addresses == {"127.0.0.1"}
    pd.testing.assert_frame_equal(*(item.patches.drop(columns=["part", "part_row"]) for item in (distributed, dataset)))
    assert np.array_equal(distributed.read_pixels(range(200)), dataset.read_pixels(range(200)))


def test_invalid_scheduler_address_is_reported(slide, model, tmp_path):
    with pytest.raises(ThyroscopeError, match="Cannot connect to a dask scheduler at 'nowhere://a'"):
        thyroscope.predict_all(slide, model, tmp_path / "out", scheduler="nowhere://a")


def test_each_local_worker_has_its_own_index(monkeypatch, tmp_path):
    def get_index_when_both_run(path):
        path.touch()
        deadline = time.monotonic() + 20
        while len(list(path.parent.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return get_local_worker_index()

    monkeypatch.setattr("thyroscope.cluster.count_usable_cores", lambda: 2)
    # Occasionally a dask worker loses its connection as it starts, and the other worker then runs both items.
    for attempt in range(3):
        (directory := tmp_path / str(attempt)).mkdir()
        indices = set()
        for completion in map_on_cluster(get_index_when_both_run, [directory / "a", directory / "b"], "local"):
            assert get_local_worker_index() is None
            indices |= {completion[1]} if completion else set()
        if len(indices) == 2:
            break
    assert indices == {0, 1}
