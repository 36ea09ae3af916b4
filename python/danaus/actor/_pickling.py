"""How values travel: by cloudpickle, with large buffers beside the pickle instead of inside it."""

import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle

from danaus import _actor

# A smaller buffer is copied, so that a small array does not keep a whole message alive.
_LARGE_BYTES = 1 << 16
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class _LargeBytes:
    """`bytes` that travel as a buffer, which saves copying them into the pickle."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (pickle.PickleBuffer(self._data),)


def _mark_large_bytes(value: Any, depth: int) -> Any:
    if type(value) is bytes and len(value) >= _LARGE_BYTES:
        return _LargeBytes(value)
    if type(value) is tuple and depth and any(type(item) in (bytes, tuple) for item in value[:8]):
        return tuple(_mark_large_bytes(item, depth - 1) for item in value)
    return value


def _reduce_storage(storage: Any, dtype: Any) -> tuple[Any, ...]:
    import ctypes

    storage = storage.cpu()
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return _load_storage, (pickle.PickleBuffer(memory) if storage.nbytes() else b"", dtype)


def _load_storage(data: Any, dtype: Any) -> Any:
    import torch

    # A copy, because torch expects to be able to resize a storage.
    storage = torch.UntypedStorage(len(data))
    if len(data):
        storage.copy_(torch.frombuffer(data, dtype=torch.uint8).untyped_storage())
    # Torch rebuilds tensors from typed storages, even those that it pickled untyped.
    dtype = dtype or torch.uint8
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _load_code(python: str, data: bytes) -> Any:
    """Another version's bytecode would load, and then crash the process or compute nonsense."""
    if python != _PYTHON:
        raise pickle.UnpicklingError(
            f"code from Python {python} cannot run on Python {_PYTHON} ({sys.executable}): use one "
            "minor version everywhere, or define it in a module that both sides import"
        )
    return marshal.loads(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:
            # cloudpickle would drop the file's name, which tracebacks and the debugger need.
            return _load_code, (_PYTHON, marshal.dumps(obj))
        if kind.__module__ == "torch.storage":
            # A tensor's memory goes as it is, and to the CPU. Torch would call `torch.save`.
            if kind.__name__ == "TypedStorage":
                return _reduce_storage(obj._untyped_storage, obj.dtype)
            if kind.__name__ == "UntypedStorage":
                return _reduce_storage(obj, None)
        return super().reducer_override(obj)


def dumps_whole(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def dumps(value: Any) -> list[Any]:
    """The pickle, then the buffers that `pickle.loads` needs with it."""
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LARGE_BYTES:
            buffers.append(memory)
        return memory.nbytes < _LARGE_BYTES

    file = io.BytesIO()
    # Two levels reach the positional arguments of a call.
    _Pickler(file, 5, stays_inside).dump(_mark_large_bytes(value, 2))
    return [file.getvalue(), *buffers]


_actor.set_codec(pickle.dumps, dumps, pickle.loads)
