"""Checks of what users give to jobs."""

from collections.abc import Mapping


def count(what: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}")
    return value


def mesh_sizes(meshes: object) -> dict[str, int]:
    if not isinstance(meshes, Mapping) or not all(isinstance(name, str) for name in meshes):
        raise TypeError(f"meshes maps names to numbers of hosts, as in {{'a': 2}}, not {meshes!r}")
    return {name: count(f"the size of mesh {name!r}", size) for name, size in meshes.items()}


def port(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value <= 0xFFFF:
        raise ValueError(f"a port is a number from 0 to 65535, not {value!r}")
    return value


def fixed_port(value: object) -> int:
    if not (number := port(value)):
        raise ValueError("the port cannot be 0 here, since nothing would tell which one was picked")
    return number


def timeout(value: object) -> float | None:
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"a timeout is a number of seconds or None, not {value!r}")
    return value


def environment(variables: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (variables or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"environment variables are strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}: {value!r} cannot be an environment variable")
    return dict(variables or {})
