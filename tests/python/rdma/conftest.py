import ctypes
import mmap
import os

import pytest

_PIECE, _PIECES = 4 << 20, 1025
_MAP_FIXED = 0x10


@pytest.fixture
def aliased():
    """Makes a little over 4 GiB out of 8 MiB: all pieces but the last are the same memory."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

    def make():
        with open(os.memfd_create("aliased"), "wb") as file:
            file.truncate(_PIECE * _PIECES)
            whole = mmap.mmap(file.fileno(), 0)
            start = ctypes.addressof(ctypes.c_char.from_buffer(whole))
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            for at in range(start, start + _PIECE * (_PIECES - 1), _PIECE):
                assert libc.mmap(at, _PIECE, access, flags, file.fileno(), 0) == at
        return memoryview(whole)

    return make
