import pytest

from tests.reading.grid_case import write_grid_project


@pytest.fixture
def grid(tmp_path):
    """A project of three slides. The first two are one specimen, and the first is open with a result."""
    case = write_grid_project(tmp_path)
    yield case
    case.slide.close()
