"""A subscriber's model always holds one whole version, whatever becomes of the publishers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from danaus.actor import Actor, SupervisionError, endpoint
from danaus.errors import ClosedError
from danaus.rdma import RDMABuffer
from danaus.weights import Catalog, Publisher, Subscriber
from waiting import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore::danaus.rdma.RDMATcpFallbackWarning")


@pytest.fixture
def catalog():
    catalog = Catalog()
    yield catalog
    catalog.stop().get()


def new_model(width=8, tied=True):
    """With ties, a scalar, integers, an odd size and an empty tensor."""
    model = nn.Sequential(nn.Embedding(7, width), nn.BatchNorm1d(width), nn.Linear(width, 7))
    if tied:
        model[2].weight = model[0].weight
    model.register_buffer("none", torch.zeros(0, 3))
    return fill(model, -1)


def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def values(model):
    return set(
        torch.cat([t.flatten().double() for t in model.state_dict().values()]).unique().tolist()
    )


class Source:
    """Version n is all n."""

    def __init__(self, catalog, width=8, **options):
        self.model = new_model(width)
        self.publisher = Publisher(catalog, self.model, **options)

    def publish(self, *versions):
        for version in versions:
            fill(self.model, version)
            self.publisher.publish(version)
        fill(self.model, -2)
        return self


class Remote(Actor):
    def __init__(self, catalog, **options):
        self.source = Source(catalog, **options)

    @endpoint
    def publish(self, *versions):
        self.source.publish(*versions)


@pytest.mark.parametrize("how", ["swapped", "in place", "mapping"])
def test_a_loaded_model_computes_what_the_published_one_does(catalog, how):
    torch.manual_seed(0)
    theirs, ours = new_model().eval(), new_model().eval()
    parameters, address = list(ours.parameters()), ours[0].weight.data_ptr()
    publisher = Publisher(catalog, theirs)
    weights = ours.state_dict() if how == "mapping" else ours
    subscriber = Subscriber(catalog, weights, in_place=how == "in place")
    assert subscriber.version is None
    for version in range(3):
        for tensor in theirs.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) * 9)
        publisher.publish(version)
        with torch.inference_mode():
            assert subscriber.load() == subscriber.version == version
        assert all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))
        assert ours(torch.arange(7)).equal(theirs(torch.arange(7)))
        assert (ours[0].weight.data_ptr() == address) == (how != "swapped")
    ours(torch.arange(7)).sum().backward()
    assert all(parameter.grad is not None for parameter in parameters)


def test_a_version_is_itself_or_the_oldest_after_it(catalog):
    Source(catalog, keep=3).publish(1, 2, 4, 6)
    assert catalog.versions().get() == [2, 4, 6]
    model = new_model()
    subscriber = Subscriber(catalog, model)
    for wanted, given in [(4, 4), (1, 2), (5, 6), (2, 2), (None, 6)]:
        assert (subscriber.load(wanted), values(model)) == (given, {given})


def test_a_version_that_is_held_is_not_read_again(catalog):
    source, model = Source(catalog).publish(3), new_model()
    subscriber = Subscriber(catalog, model)
    subscriber.load()
    fill(model, 9)
    assert [subscriber.load(), subscriber.load(3), subscriber.load(0)] == [3, 3, 3]
    source.publisher.close()
    assert (subscriber.load(), values(model)) == (3, {9})


def test_a_load_waits_for_its_version(catalog):
    source, subscriber = Source(catalog), Subscriber(catalog, new_model())
    with pytest.raises(TimeoutError, match="no weights came within 0 s: none has been published"):
        subscriber.load(timeout=0)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(subscriber.load, 2, timeout=PATIENCE)
        source.publish(1, 2)
        assert loading.result() == 2


def test_a_load_ends_with_the_catalog():
    catalog = Catalog()
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(Subscriber(catalog, new_model()).load, timeout=PATIENCE)
        catalog.stop().get()
        assert isinstance(loading.exception(), SupervisionError)


def test_a_version_that_is_half_overwritten_is_never_installed(catalog, monkeypatch):
    source, model = Source(catalog, keep=1).publish(1), new_model()
    subscriber = Subscriber(catalog, model)
    subscriber.load()
    source.publish(2)
    copies, copy = iter(range(3)), torch.Tensor.copy_

    def copy_for_a_while(*tensors):
        next(copies)
        return copy(*tensors)

    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(torch.Tensor, "copy_", copy_for_a_while)
        source.publish(3)
    assert catalog.versions().get() == [2]
    with pytest.raises(TimeoutError, match="version 2 could not be read"):
        subscriber.load(2, timeout=0)
    assert (subscriber.load(), values(model)) == (1, {1})
    source.publish(3)
    assert (subscriber.load(2), values(model)) == (3, {3})


def test_a_version_that_is_replaced_as_it_is_read_gives_way_to_the_next(catalog, monkeypatch):
    source, model = Source(catalog, keep=1).publish(1), new_model()
    read_into = RDMABuffer.read_into

    def overtaken(buffer, *arguments, **options):
        monkeypatch.setattr(RDMABuffer, "read_into", read_into)
        source.publish(2)
        return read_into(buffer, *arguments, **options)

    monkeypatch.setattr(RDMABuffer, "read_into", overtaken)
    assert (Subscriber(catalog, model).load(1), values(model)) == (2, {2})


def test_a_reader_that_races_a_publisher_sees_only_whole_versions(catalog, new_procs):
    width, last = 1 << 15, 150
    remote = new_procs(preload=["danaus.weights"]).spawn("r", Remote, catalog, width=width, keep=1)
    published = remote.publish.call_one(*range(last + 1))
    model = new_model(width)
    subscriber = Subscriber(catalog, model)
    while subscriber.version != last:
        version = subscriber.load((subscriber.version or 0) + 1, timeout=PATIENCE)
        assert all(tensor.eq(version).all() for tensor in model.state_dict().values())
    published.get()


def test_readers_do_without_a_dead_publisher_whose_versions_are_then_cleared(catalog, new_procs):
    procs = new_procs(preload=["danaus.weights"])
    procs.spawn("doomed", Remote, catalog, keep=3).publish.call_one(1, 2, 3).get()
    survivor, model = Source(catalog).publish(2), new_model()
    subscriber = Subscriber(catalog, model)
    assert subscriber.load(1) == 1
    procs.kill().get()
    with pytest.raises(TimeoutError, match="version 3 could not be read"):
        subscriber.load(3, timeout=0)
    assert values(model) == {1}
    assert (subscriber.load(), values(model)) == (2, {2})
    survivor.publish(4, 5, 6)
    assert catalog.versions().get() == [5, 6]


def test_floats_can_be_published_in_another_type(catalog):
    Source(catalog, dtype=torch.bfloat16).publish(257)
    model = new_model().bfloat16()
    Subscriber(catalog, model).load()
    assert model[0].weight.eq(256).all() and model[1].num_batches_tracked == 257


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (lambda: new_model(width=9), r"\[7, 9\]\) in place of .*\[7, 8\]"),
        (lambda: new_model().double(), "float64.* in place of .*float32"),
        (lambda: new_model(tied=False), r"has 0.weight \(.* in place of 0.weight = 2.weight"),
        (lambda: new_model().append(nn.PReLU()), "has 3.weight .* in place of nothing"),
    ],
)
def test_another_model_is_told_where_it_differs(catalog, other, complaint):
    Source(catalog).publish(1)
    with pytest.raises(ValueError, match=f"version 1 does not fit: .*{complaint}"):
        Subscriber(catalog, other()).load()


def test_misuse_is_refused(catalog):
    source = Source(catalog).publish(5)
    with pytest.raises(ValueError, match="version 5 cannot follow version 5"):
        source.publish(5)
    with pytest.raises(TypeError, match="float"):
        source.publisher.publish(6.0)
    source.model.double()
    with pytest.raises(ValueError, match="the layout has changed"):
        source.publish(6)
    with source.publisher, contextlib.closing(source.publisher):
        assert catalog.versions().get() == [5]
    assert catalog.versions().get() == []
    with pytest.raises(ClosedError):
        source.publish(7)
    with pytest.raises(ValueError, match="keep"):
        Source(catalog, keep=0)
    with pytest.raises(ValueError, match="no weights"):
        Publisher(catalog, nn.ReLU())
    with pytest.raises(TypeError, match="weight is not a dense tensor"):
        Subscriber(catalog, nn.Linear(2, 2, device="meta"))
