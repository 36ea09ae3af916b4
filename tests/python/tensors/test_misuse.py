"""What the controller refuses at once."""

import pickle

import pytest
import torch

import danaus
from danaus import Stream, fetch_shard, inspect, no_mesh, remote
from tensors.shards import ranks, values

USES = {
    "operator": lambda x: x + 1,
    "list": lambda x: torch.cat([x, x]),
    "reduce": lambda x: x.reduce("rows"),
    "to_mesh": lambda x: x.to_mesh(x.mesh),
    "remote": lambda x: remote(print, propagate="inspect")(x),
    "compile": lambda x: danaus.compile(torch.neg)(x),
    "fetch": fetch_shard,
    "borrow": lambda x: Stream("third").borrow(x),
}


def tagged(tag):
    return pytest.raises(TypeError, match=f"^{tag}: ")


def test_a_local_tensor_is_refused_beside_distributed_ones(mesh):
    local, scalar = torch.ones(2), torch.tensor(2.0)
    with mesh.activate():
        x = torch.ones(2)
        for use in [
            lambda: x + local,
            lambda: local < x,
            lambda: fetch_shard([x, local]),
            lambda: local.add_(x),
            lambda: scalar.add_(x.sum()),
            lambda: torch.stack([x, local]),
            lambda: x.reduce("rows", out=local),
            lambda: danaus.reduce([x, local], "rows"),
            lambda: Stream("other").borrow(local),
            lambda: x.set_(local.untyped_storage()),
        ]:
            with tagged("LOCAL_TENSOR"):
                use()
        assert type(local * 2) is torch.Tensor
    with tagged("LOCAL_TENSOR"):
        x + local
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "text"
    assert inspect(x * scalar).tolist() == [2, 2]


def test_tensors_of_other_meshes_are_refused(active, own_procs):
    x, row = torch.ones(2), active.slice(rows=0)
    y = x.slice_mesh(rows=0).to_mesh(row)
    for use in [lambda: x + y, lambda: y + torch.ones(2), lambda: fetch_shard([x, y])]:
        with tagged("WRONG_MESH"):
            use()
    with no_mesh.activate(), tagged("WRONG_MESH"):
        x + y
    with tagged("WRONG_MESH"):
        remote(print).call(y, x)
    with tagged("WRONG_MESH"):
        y.to_mesh(own_procs({"cols": 2}))
    with active.slice(rows=0).activate():
        assert values(y + torch.ones(2)) == values(y + 1) == [[2, 2]] * 2


@pytest.mark.parametrize("use", [use for use in USES if use not in ("fetch", "borrow")])
def test_a_tensor_of_another_stream_is_refused(active, use):
    x = torch.ones(2)
    with Stream("other").activate(), tagged("WRONG_STREAM"):
        USES[use](x)


@pytest.mark.parametrize("use", USES)
def test_a_dropped_tensor_and_its_views_are_refused(active, use):
    x = torch.ones(2)
    view, copy = x[:1], x.clone()
    x.drop()
    x.drop()
    assert (view.dropped, copy.dropped) == (True, False)
    with tagged("DROPPED"):
        USES[use](view)


@pytest.mark.parametrize("use", USES)
def test_a_tensor_lent_for_writing_is_refused(active, use):
    x = torch.ones(2)
    with Stream("other").borrow(x[:1], mutable=True)[1], tagged("BORROWED"):
        USES[use](x)


def test_neither_stream_may_write_to_what_both_may_read(active):
    x, other = torch.ones(2), Stream("other")
    borrowed, borrow = other.borrow(x)
    writes = [
        lambda t: t[0].add_(1),
        lambda t: torch.neg(t, out=t),
        lambda t: t.reduce_("rows"),
        lambda t: remote(torch.neg_, propagate=torch.neg_)(t),
        lambda t: danaus.compile(torch.neg_)(t),
        lambda t: Stream("third").borrow(t, mutable=True),
    ]
    for write in [*writes, danaus.Tensor.drop]:
        with tagged("BORROWED"):
            write(x)
    with other.activate():
        for write in writes:
            with tagged("BORROWED"):
                write(borrowed)
    with Stream("third").borrow(borrowed)[1], tagged("BORROWED"):
        borrow.drop()
    borrow.drop()
    with other.activate(), tagged("DROPPED"):
        borrowed + 1
    assert inspect(x.add_(1)).tolist() == [2, 2]


@pytest.mark.parametrize("use", ["reduce", "to_mesh", "compile"])
def test_what_has_no_gradient_refuses_a_tensor_that_needs_one(active, use):
    x = torch.ones(2, requires_grad=True)
    with tagged("REQUIRES_GRAD"):
        USES[use](x)
    with torch.no_grad():
        assert not USES[use](x).requires_grad


@pytest.mark.parametrize(
    ("use", "kind", "text"),
    [
        (lambda x: x.reduce("hosts"), KeyError, "no dimension 'hosts'"),
        (lambda x: x.reduce(["rows", "rows"]), ValueError, "named twice"),
        (lambda x: x.reduce("rows", "mean"), ValueError, "no reduction 'mean'"),
        (lambda x: x.reduce("rows", "band"), TypeError, "not defined for torch.float32"),
        (lambda x: x.reduce("rows", scatter=True), TypeError, r"size 2, but the shape is \[3\]"),
        (lambda x: x.sum().reduce("rows", scatter=True), TypeError, r"shape is \[\]"),
        (lambda x: x.reduce(["rows", "cols"], "stack"), ValueError, "one dimension"),
        (lambda x: x[:2].reduce(["rows", "cols"], scatter=True), ValueError, "one dimension"),
        (lambda x: x.reduce("rows", out=x[:2]), ValueError, r"shape \[3\].*shape \[2\]"),
        (lambda x: x.reduce_("rows", "stack"), ValueError, r"shape \[2, 3\].*shape \[3\]"),
        (lambda x: x.reduce("rows", mesh=x.mesh), NotImplementedError, "to_mesh"),
        (lambda x: x.to_mesh(x.mesh.slice(rows=0)), ValueError, "'rows' of size 2"),
        (lambda x: x.to_mesh(x.mesh.slice(cols=slice(1))), ValueError, "'cols' of size 2"),
        (lambda x: x.to_mesh("procs"), TypeError, "ProcMesh"),
        (lambda x: x @ x[:2], RuntimeError, "inconsistent tensor size"),
        (lambda x: pickle.dumps(x), TypeError, "fetch it"),
        (lambda x: remote(print, propagate="guess"), ValueError, "'guess'"),
        (lambda x: remote(print).call_one(), ValueError, "mesh of 1 proc"),
    ],
)
def test_a_wrong_argument_is_named(active, use, kind, text, caplog):
    with pytest.raises(kind, match=text):
        use(torch.ones(3))
    assert caplog.text == ""


def test_the_functions_over_pytrees_do_what_the_methods_do(active):
    tree = {"a": ranks(active), "b": [ranks(active) * 2, "kept"]}
    assert inspect(danaus.reduce(tree, "rows"), cols=1) == {"a": 4, "b": [8, "kept"]}
    assert inspect(danaus.to_mesh(tree, active), cols=1) == {"a": 1, "b": [2, "kept"]}
    moved = danaus.slice_mesh(tree, rows=1).to_mesh(active.slice(rows=0))
    assert inspect(moved, cols=1) == {"a": 3, "b": [6, "kept"]}
    danaus.reduce_(tree, ())
    assert inspect(tree) == {"a": 6, "b": [12, "kept"]}
    out = torch.zeros(2, 2, dtype=torch.int64)
    assert tree["a"].reduce("rows", "stack", out=out[:, 1]).stride() == (2,)
    assert inspect(out).tolist() == [[0, 6], [0, 6]]
