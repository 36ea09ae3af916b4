"""The process groups on their own, configured through a store, with a thread for each member."""

import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.futures import Future

from danaus import ft
from danaus.errors import AbortedError
from danaus.ft import collectives, futures, process_group
from waiting import PATIENCE

LONG = timedelta(seconds=PATIENCE)
SHORT = timedelta(milliseconds=10)


@pytest.fixture
def groups(configure):
    return configure([ft.ProcessGroupGloo(LONG) for _ in range(3)])


def each(groups, start):
    for work in [start(rank, group) for rank, group in enumerate(groups)]:
        assert work.wait()


def options(kind, **fields):
    result = kind()
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def values(rank):
    return torch.arange(6.0) + 10 * rank


def test_reductions(groups):
    pairs = [[values(rank).view(2, 3).t(), values(rank) * 1j] for rank in range(3)]
    average = options(dist.AllreduceCoalescedOptions, reduceOp=ReduceOp.AVG)
    each(groups, lambda rank, group: group.allreduce_coalesced(pairs[rank], average))
    for strided, imaginary in pairs:
        assert torch.equal(strided, values(1).view(2, 3).t())
        assert torch.equal(imaginary, values(1) * 1j)

    tensors = [values(rank).long() for rank in range(3)]
    each(groups, lambda rank, group: group.allreduce([tensors[rank]], ReduceOp.MAX))
    assert all(torch.equal(tensor, values(2).long()) for tensor in tensors)

    listed, whole = torch.empty(2, 3, 2)
    each(groups, lambda r, g: g.reduce_scatter([listed[r]], [values(r).chunk(3)], ReduceOp.SUM))
    each(groups, lambda r, g: g.reduce_scatter_tensor_coalesced([whole[r]], [values(r)]))
    assert listed.flatten().tolist() == whole.flatten().tolist() == (values(1) * 3).tolist()


def test_copies(groups):
    everyone = torch.stack([values(rank) for rank in range(3)])
    listed, whole = torch.empty(2, 3, 3, 6)
    each(groups, lambda r, g: g.allgather([listed[r].unbind()], [values(r)]))
    each(groups, lambda r, g: g.allgather_into_tensor_coalesced([whole[r]], [values(r)]))
    assert (listed == everyone).all() and (whole == everyone).all()

    got = [torch.empty(3 * (rank + 1)) for rank in range(3)]
    each(groups, lambda r, g: g.alltoall_base(got[r], values(r), [], [1, 2, 3]))
    assert got[1].tolist() == [1, 2, 11, 12, 21, 22]

    each(groups, lambda rank, group: group.broadcast_one(everyone[rank], 2))
    assert (everyone == values(2)).all()

    works = [groups[0].send([values(5)], 2, 7), groups[2].recv([everyone[0]], 0, 7)]
    assert all(work.wait() for work in works) and torch.equal(everyone[0], values(5))
    each(groups, lambda _, group: group.barrier())


def test_quantized_reductions(groups):
    inputs = torch.randn(3, 5, 300, generator=torch.Generator().manual_seed(0))
    tensors, shares = inputs.clone(), torch.empty(3, 2, 300)
    each(groups, lambda r, g: collectives.allreduce_quantized([tensors[r]], ReduceOp.AVG, g))
    assert (tensors == tensors[0]).all()
    assert 1e-4 < (tensors[0] - inputs.mean(0)).abs().max() < 0.05

    scatter = collectives.reduce_scatter_quantized
    each(groups, lambda r, g: scatter(shares[r], [inputs[r]], ReduceOp.SUM, g))
    expected = torch.cat([inputs.sum(0), torch.zeros(1, 300)])
    torch.testing.assert_close(shares.view(6, 300), expected, atol=0.15, rtol=0)


def test_work_completes_its_future_and_honours_a_deadline(groups):
    tensors = torch.ones(3, 2)
    work = groups[0].allreduce([tensors[0]])
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    assert not work.is_completed()
    with pytest.raises(TimeoutError):
        work.wait(SHORT)
    each(groups[1:], lambda rank, group: group.allreduce([tensors[rank + 1]]))
    assert doubled.wait().tolist() == [6, 6]


def test_an_aborted_group_works_again_once_configured(groups, configure):
    work = groups[0].barrier()
    groups[0].abort()
    with pytest.raises(AbortedError):
        work.wait()
    with pytest.raises(AbortedError):
        work.get_future().wait()
    smaller = configure([groups[2], groups[0]])
    assert (groups[0].rank(), groups[0].size()) == (1, 2)
    each(smaller, lambda _, group: group.barrier())
    groups[0].set_timeout(SHORT)
    with pytest.raises(TimeoutError):
        groups[0].barrier().wait()


def test_a_swallowed_error_stays_until_the_group_is_configured(configure):
    fake = process_group.FakeProcessGroupWrapper(process_group.ProcessGroupDummy(0, 1))
    (group,) = configure([process_group.ErrorSwallowingProcessGroupWrapper(fake)])
    error = RuntimeError("injected")
    fake.report_future_error(error)
    for _ in range(2):
        assert group.allreduce([torch.ones(1)], ReduceOp.SUM).wait()
        assert group.error() is error
    configure([group])
    assert (group.error(), fake.parent.configure_count) == (None, 2)


def test_the_dummy_copies():
    output = torch.empty(6)
    process_group.ProcessGroupDummy(0, 1).allgather([[output]], [values(1)]).wait()
    assert torch.equal(output, values(1))


def test_a_registered_group_serves_torch_distributed(groups):
    from torch.distributed import _functional_collectives as functional

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = groups[0].register("test")
        others = [other.allreduce([values(1)]) for other in groups[1:] * 2]
        tensor = values(1)
        dist.all_reduce(tensor, group=group)
        assert torch.equal(tensor, values(1) * 3)
        assert torch.equal(functional.all_reduce(values(1), "sum", group), tensor)
        assert all(work.wait() for work in others)
        group.unregister()
    finally:
        dist.destroy_process_group()


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="until it is configured"):
        ft.ProcessGroupGloo().barrier()
    with pytest.raises(ValueError, match="host:port/prefix"):
        ft.ProcessGroupGloo().configure("nowhere", "a", 0, 1)
    with pytest.raises(NotImplementedError, match="does not offer ProcessGroupXCCL"):
        ft.ProcessGroupXCCL()
    assert not hasattr(ft, "device_mesh")


def test_the_package_loads_torch_only_when_needed():
    code = "import sys, danaus.ft as ft; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_deadlines_for_futures():
    with pytest.raises(TimeoutError):
        futures.future_timeout(Future(), SHORT).wait()
    with pytest.raises(TimeoutError):
        futures.future_wait(Future(), SHORT)
    prompt = Future()
    timed = futures.future_timeout(prompt, LONG)
    prompt.set_result(3)
    assert futures.future_wait(timed, LONG) == 3
    fired = threading.Event()
    with futures.context_timeout(fired.set, SHORT):
        assert fired.wait(PATIENCE)


def test_the_sampler_has_a_shard_for_each_process_of_each_replica():
    sampler = ft.DistributedSampler(range(24), 2, 3, group_rank=1, num_replicas=2, shuffle=False)
    assert (sampler.global_rank, sampler.global_world_size) == (5, 6)
    assert list(sampler) == [5, 11, 17, 23]
