import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.slides.annotations.vertices import delete_vertex, find_vertex, insert_vertex, move_vertex

FRAME = shapely.box(0, 0, 100, 100).difference(shapely.box(40, 40, 60, 60))


@given(st.floats(1, 99), st.floats(1, 50))
def test_dragging_an_edge_adds_a_triangle_and_deleting_its_vertex_removes_it(x, height):
    geometry, vertex = insert_vertex(FRAME, (x, 0.5), 0.9)
    moved = move_vertex(geometry, vertex, (x, -height))
    assert moved.area == pytest.approx(FRAME.area + 100 * height / 2)
    assert delete_vertex(moved, (x, -height)).equals(FRAME)


@pytest.mark.parametrize("vertex", sorted(set(map(tuple, shapely.get_coordinates(FRAME).tolist()))))
def test_any_vertex_can_be_deleted_down_to_a_triangle(vertex):
    reduced = delete_vertex(shapely.Polygon(FRAME.exterior if vertex[0] in (0, 100) else FRAME.interiors[0]), vertex)
    assert reduced.area == (5000 if vertex[0] in (0, 100) else 200)
    assert delete_vertex(reduced, reduced.exterior.coords[1]) is reduced


def test_nothing_is_found_beyond_the_tolerance():
    assert (find_vertex(FRAME, (43, 44), 5), find_vertex(FRAME, (43, 44), 4.9)) == ((40, 40), None)
    assert insert_vertex(FRAME, (20, 20), 19) is None
