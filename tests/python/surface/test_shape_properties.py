"""Any chain of operations on a mesh selects what the same chain selects from a NumPy array."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from danaus.mesh import Extent, NDSlice, Shape, ValueMesh
from properties import examples

bounds = st.none() | st.integers(-8, 8)
slices = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 4) | st.just(2**70))


def take_an_index(data, mesh, array, axis, label):
    index = data.draw(st.integers(0, array.shape[axis] - 1))
    return mesh.slice(**{label: index}), array.take(index, axis)


def take_a_slice(data, mesh, array, axis, label):
    indices = data.draw(slices)
    selected = array[(slice(None),) * axis + (indices,)]
    if selected.size:
        return mesh.slice(**{label: indices}), selected
    with pytest.raises(ValueError, match="selects nothing"):
        mesh.slice(**{label: indices})
    return mesh, array


def split(data, mesh, array, axis, label):
    size = array.shape[axis]
    inner = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    names = (f"{label}o", f"{label}i")
    known = data.draw(st.sampled_from([{names[0]: size // inner}, {names[1]: inner}]))
    sizes = (*array.shape[:axis], size // inner, inner, *array.shape[axis + 1 :])
    return mesh.split(**{label: names}, **known), array.reshape(sizes)


def rename(data, mesh, array, axis, label):
    return mesh.rename(**{label: f"{label}r"}), array


def flatten(data, mesh, array, axis, label):
    if (np.diff(array.ravel()) == 1).all():
        return mesh.flatten("flat"), array.ravel()
    with pytest.raises(ValueError, match="not contiguous"):
        mesh.flatten("flat")
    return mesh, array


OPERATIONS = (take_an_index, take_a_slice, take_a_slice, split, rename, flatten)


@examples(300)
@given(sizes=st.lists(st.integers(1, 6), max_size=4), data=st.data())
def test_views_agree_with_numpy(sizes, data):
    shape = Shape("abcd"[: len(sizes)], NDSlice.new_row_major(sizes))
    mesh = ValueMesh(shape, range(math.prod(sizes)))
    array = np.arange(math.prod(sizes)).reshape(sizes)
    for operation in data.draw(st.lists(st.sampled_from(OPERATIONS), max_size=6)):
        if array.ndim:
            axis = data.draw(st.integers(0, array.ndim - 1))
            mesh, array = operation(data, mesh, array, axis, mesh.extent.labels[axis])

    assert tuple(mesh.sizes.values()) == array.shape
    assert [(tuple(point.values()), value) for point, value in mesh] == list(np.ndenumerate(array))
    assert all(mesh.item(**point) == mesh.get(point.rank) == value for point, value in mesh)
    assert list(pickle.loads(pickle.dumps(mesh))) == list(mesh)


@pytest.mark.parametrize(
    ("labels", "sizes", "error", "message"),
    [
        (["a", "a"], [1, 1], ValueError, "two dimensions are named 'a'"),
        (["a"], [1, 1], ValueError, "2 sizes for 1 dimensions"),
        (["a"], [-1], ValueError, "not negative"),
        (["a"], [1.0], TypeError, "float"),
        ([0], [1], TypeError, "must be a string"),
        (["a\0b"], [1], ValueError, "null"),
        (["a", "b"], [2**40, 2**40], ValueError, "too large"),
        ([str(n) for n in range(33)], [1] * 33, ValueError, "at most 32 dimensions"),
    ],
)
def test_bad_extents(labels, sizes, error, message):
    with pytest.raises(error, match=message):
        Extent(labels, sizes)
