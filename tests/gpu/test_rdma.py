"""`danaus.rdma` on a slice of a stand-in's memory, which the processor cannot touch."""

import pytest

from rigging import APART, NEWEST, evaluate, rigged

PROGRAM = """
import ctypes, multiprocessing, os, random, warnings
from danaus import _device
from danaus.rdma import RDMABuffer, _buffer, _memory

BLOCK, START, SIZE = 24 << 20, 5003, (17 << 20) + 1
warnings.simplefilter("ignore")
# An address stands for a tensor there.
_buffer.memory_of = lambda data: (
    _memory.Memory(data, SIZE, True, None) if isinstance(data, int) else _memory.memory_of(data)
)

def at(data):
    return ctypes.addressof(ctypes.c_char.from_buffer(data))

def noise(seed, size):
    return bytearray(random.Random(seed).randbytes(size))

def block_of(data):
    found = _device.open()
    driver, address = ctypes.CDLL(found["library"]), ctypes.c_void_p()
    driver.machine_select(0)
    allocate = driver.cuMemAlloc_v2 if found["platform"] == "cuda" else driver.hipMalloc
    assert not allocate(ctypes.byref(address), ctypes.c_size_t(BLOCK))
    _device.copy(address.value, at(data), BLOCK)
    return address.value

def holds(block, seed, inside):
    expected, found = noise(seed, BLOCK), bytearray(BLOCK)
    expected[START : START + SIZE] = inside
    _device.copy(at(found), block, BLOCK)
    return found == expected

def own(pipe):
    if "DANAUS_HOST_ID" in os.environ:
        os.environ["DANAUS_HOST_ID"] += " too"
    block = block_of(noise(1, BLOCK))
    pipe.send(RDMABuffer(block + START))
    while seed := pipe.recv():
        pipe.send(holds(block, 1, noise(seed, BLOCK)[START : START + SIZE]))

pipe, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=own, args=(theirs,), daemon=True).start()
theirs.close()
buffer, lent = pipe.recv(), noise(1, BLOCK)[START : START + SIZE]

buffer.read_into(memoryview(on_host := bytearray(SIZE))).get()
buffer.read_into((block := block_of(noise(2, BLOCK))) + START).get()
result = [on_host == lent, holds(block, 2, lent)]

buffer.write_from(memoryview(noise(3, BLOCK))[START : START + SIZE]).get()
result.append(pipe.send(3) or pipe.recv())
buffer.write_from(block_of(noise(4, BLOCK)) + START).get()
result.append(pipe.send(4) or pipe.recv())
"""


@pytest.mark.parametrize("version", NEWEST)
@pytest.mark.parametrize("where", [{}, APART], ids=["one host", "tcp"])
def test_reads_and_writes_leave_the_rest_of_the_block_alone(tmp_path, version, where):
    env = rigged(version, tmp_path, DANAUS_RDMA_DISABLE_IBVERBS="1") | where
    assert evaluate(PROGRAM, env) == [True] * 4
