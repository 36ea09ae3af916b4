import pickle

import pytest

from contract.helpers import Worker
from danaus import NDSlice, Shape
from danaus.actor import Extent, Point, ValueMesh, this_host

SHAPE = Shape(["rows", "gpus"], NDSlice.new_row_major([2, 6]))
VALUES = ValueMesh(SHAPE, list(range(12)))


def test_an_int_removes_its_dimension():
    assert VALUES.slice(rows=1).sizes == {"gpus": 6}
    assert VALUES.slice(gpus=2).values() == [2, 8]
    assert VALUES.slice(rows=1, gpus=2).sizes == {}


@pytest.mark.parametrize(
    "indices", [slice(2, 3), slice(None), slice(1, None, 2), slice(-2, None), slice(4, 99)]
)
def test_a_slice_keeps_its_dimension_and_renumbers_it(indices):
    expected = list(range(6))[indices]
    view = VALUES.slice(rows=0, gpus=indices)
    assert [(point["gpus"], value) for point, value in view] == list(enumerate(expected))


@pytest.mark.parametrize(
    ("dims", "error"),
    [
        ({"hosts": 0}, TypeError),
        ({"gpus": "1"}, TypeError),
        ({"gpus": -1}, IndexError),
        ({"gpus": 6}, IndexError),
        ({"gpus": slice(2, 2)}, ValueError),
        ({"gpus": slice(6, 9)}, ValueError),
        ({"gpus": slice(None, None, -1)}, ValueError),
        ({"gpus": slice(0, 4, 0)}, ValueError),
    ],
)
def test_bad_slices(dims, error):
    with pytest.raises(error):
        VALUES.slice(**dims)


def test_a_point_unpacks_into_slice():
    assert VALUES.slice(**Point(7, VALUES.extent)).item() == 7


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 3}, {"dp": 3, "tp": 2}])
def test_split_names_the_outermost_first_and_infers_one_size(sizes):
    view = VALUES.split(gpus=("dp", "tp"), **sizes)
    assert list(view.sizes.items()) == [("rows", 2), ("dp", 3), ("tp", 2)]
    assert view.item(rows=1, dp=2, tp=0) == 10


@pytest.mark.parametrize(
    "parts",
    [
        {"gpus": "dp"},
        {"gpus": ("dp", "tp")},
        {"gpus": ("dp", "tp"), "tp": 4},
        {"gpus": ("dp", "tp"), "dp": 2, "tp": 2},
        {"gpus": ("rows", "tp"), "tp": 2},
        {"gpus": ("dp", "tp"), "tp": 2, "pp": 1},
        {"hosts": ("dp", "tp"), "tp": 2},
    ],
)
def test_bad_splits(parts):
    with pytest.raises(ValueError):
        VALUES.split(**parts)


def test_rename_keeps_order_and_sizes():
    assert list(VALUES.rename(rows="dp").sizes.items()) == [("dp", 2), ("gpus", 6)]
    assert list(VALUES.rename(rows="gpus", gpus="rows").sizes.items()) == [("gpus", 2), ("rows", 6)]


def test_flatten_needs_contiguous_ranks():
    assert VALUES.flatten("all").sizes == {"all": 12}
    assert VALUES.slice(rows=1).flatten("all").values() == list(range(6, 12))
    for sparse in (VALUES.slice(gpus=1), VALUES.slice(gpus=slice(0, 2))):
        with pytest.raises(ValueError):
            sparse.flatten("all")


def test_sizes():
    assert VALUES.size() == VALUES.size(["rows", "gpus"]) == len(VALUES) == 12
    assert VALUES.size("gpus") == 6
    assert list(VALUES._labels) == ["rows", "gpus"]
    with pytest.raises(KeyError):
        VALUES.size("hosts")


def test_every_kind_of_mesh_gives_views_of_its_own_kind(procs):
    actors = procs.spawn("worker", Worker)
    for mesh in (procs, actors, actors.rank.call().get()):
        view = mesh.flatten("all").split(all=("a", "b"), b=2).rename(a="c").slice(c=1)
        assert type(view) is type(mesh)
        assert (view.sizes, len(view), view.extent) == ({"b": 2}, 2, Extent(["b"], [2]))
    assert type(this_host().flatten("all")) is type(this_host())


def test_extent():
    extent = Extent(["rows", "gpus"], [2, 6])
    assert (extent.labels, extent.sizes, extent.nelements) == (["rows", "gpus"], [2, 6], 12)
    assert (len(extent), extent["gpus"], extent.keys()) == (2, 6, ["rows", "gpus"])
    assert pickle.loads(pickle.dumps(extent)) == extent
    assert extent != dict(extent) == {"rows": 2, "gpus": 6}
    assert extent != Extent(["gpus", "rows"], [6, 2])
    assert str(extent) == "{rows: 2, gpus: 6}"
    assert Extent([], []).nelements == 1


def test_point():
    point = Point(7, VALUES.extent)
    assert (point.rank, point.extent, point.size("gpus")) == (7, VALUES.extent, 6)
    assert point.keys() == ["rows", "gpus"]
    assert pickle.loads(pickle.dumps(point)) == point
    assert point != dict(point) == {"rows": 1, "gpus": 1}
    assert str(point) == repr(point) == "{'rows': 1/2, 'gpus': 1/6}"
    with pytest.raises(ValueError):
        str(Point(12, VALUES.extent))


@pytest.mark.parametrize("mapping", [VALUES.extent, Point(0, VALUES.extent)])
def test_extents_and_points_are_read_only_and_refuse_missing_names(mapping):
    with pytest.raises(ValueError):
        mapping["hosts"]
    with pytest.raises(TypeError):
        mapping["gpus"] = 1


def test_shape_by_hand():
    shape = Shape(["gpus"], NDSlice(offset=1, sizes=[3], strides=[2]))
    assert (shape.labels, shape.ranks(), shape.extent) == (
        ["gpus"],
        [1, 3, 5],
        Extent(["gpus"], [3]),
    )
    assert (shape.ndslice.offset, shape.ndslice.sizes, shape.ndslice.strides) == (1, [3], [2])
    assert SHAPE.at("gpus", 1).ranks() == [1, 7]
    assert SHAPE.select("gpus", slice(1, 3)).ranks() == [1, 2, 7, 8]


def test_iterating_values_gives_pairs_whose_points_are_relative():
    view = VALUES.slice(gpus=3)
    assert (
        list(view) == list(view.items()) == [(Point(0, view.extent), 3), (Point(1, view.extent), 9)]
    )


@pytest.mark.parametrize("coordinates", [{"gpus": 0}, {"rows": 0, "gpus": 0, "hosts": 0}])
def test_item_needs_every_dimension_and_no_other(coordinates):
    with pytest.raises(KeyError):
        VALUES.slice(rows=slice(0, 1)).item(**coordinates)


def test_get_counts_within_the_view():
    assert VALUES.slice(rows=1).get(2) == 8
    with pytest.raises(ValueError):
        VALUES.slice(rows=1).get(6)


def test_a_value_mesh_needs_a_value_for_each_point():
    with pytest.raises(ValueError, match=r"(?s)(?=.*\b11\b)(?=.*\b12\b)"):
        ValueMesh[int](SHAPE, list(range(11)))


def test_an_endpoint_may_return_a_value_mesh(proc):
    view = proc.spawn("worker", Worker).run.call_one(lambda: VALUES.slice(gpus=1)).get()
    assert (view.sizes, view.values()) == ({"rows": 2}, [1, 7])
