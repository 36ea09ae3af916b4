"""A process with a stand-in's GPU and some groups. Each line of its input is an expression, and
each line of its output a value. It needs no torch."""

import ctypes
import json
import os
import sys
from array import array

from danaus import _collective, _device, _gpu, _link

LENGTH = 1000
GPU = int(sys.argv[1])

_IS_CUDA = _device.open()["platform"] == "cuda"
_driver = ctypes.CDLL(_device.open()["library"])
_library = ctypes.CDLL("libnccl.so.2" if _IS_CUDA else "librccl.so.1")
_gpu.place_of = lambda tensor: (GPU, 0)


class Tensor:
    is_cpu, dtype, nbytes = False, "float32", 4 * LENGTH

    def __init__(self, value):
        address = ctypes.c_void_p()
        allocate = _driver.cuMemAlloc_v2 if _IS_CUDA else _driver.hipMalloc
        _driver.machine_select(GPU)
        assert not allocate(ctypes.byref(address), ctypes.c_size_t(self.nbytes))
        self._address, values = address.value, array("f", [value] * LENGTH)
        _device.copy(self._address, values.buffer_info()[0], self.nbytes)

    def detach(self):
        return self

    def is_contiguous(self):
        return True

    def data_ptr(self):
        return self._address

    def values(self):
        values = array("f", bytes(self.nbytes))
        _device.copy(values.buffer_info()[0], self._address, self.nbytes)
        return sorted(set(values))


groups = [_collective.Group(), _collective.Group()]
given, results, works = Tensor(2**GPU), [Tensor(0), Tensor(0)], {}


def word(name, value=None):
    """Reads or sets one of the stand-ins' variables."""
    variable = ctypes.c_int.in_dll(_library, f"standin_{name}")
    if value is not None:
        variable.value = value
    return variable.value


def start(which=0):
    works[which] = groups[which].allreduce(given, results[which], direct=True)


def finish(which=0):
    """The sum and its way, or the error. The input must be intact either way."""
    try:
        works[which].wait()
        (total,) = results[which].values()
        outcome = [total, works[which].detour or "direct"]
    except (RuntimeError, TimeoutError) as error:
        outcome = f"{type(error).__name__}: {error}"
    assert given.values() == [2**GPU]
    return outcome


def sent_over_tcp():
    return _link.traffic()[0]


def holdings():
    with open("/proc/self/maps") as maps:
        shared = sum(line.split()[1].endswith("s") for line in maps)
    tasks = os.listdir("/proc/self/task")
    return [word("objects"), len(os.listdir("/proc/self/fd")), len(tasks), shared]


for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
