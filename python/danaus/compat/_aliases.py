"""An import hook that gives Danaus's modules a second name.

`monarch.actor` is the very object `danaus.actor`, so there is one runtime under either name, and
assigning to `monarch.actor.unhandled_fault_hook` works.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

PACKAGES = {"monarch": "danaus", "torchft": "danaus.ft"}

# Programs reach into these for names that Monarch does not export, such as SupervisionError.
_INTERNALS = (
    "monarch._rust_bindings.monarch_hyperactor.channel",
    "monarch._rust_bindings.monarch_hyperactor.shape",
    "monarch._rust_bindings.monarch_hyperactor.supervision",
    "monarch._src.actor.actor_mesh",
    "monarch._src.actor.endpoint",
    "monarch._src.actor.future",
    "monarch._src.actor.host_mesh",
    "monarch._src.actor.proc_mesh",
)
# And these are, in Danaus, the public modules themselves.
_MOVED = {
    "monarch._src.job.job": "danaus.job",
    "monarch._src.job.kubernetes": "danaus.job.kubernetes",
    "monarch._src.job.process": "danaus.job",
    "monarch._src.job.slurm": "danaus.job",
}


def _is_internal(name: str) -> bool:
    return any(f"{internal}.".startswith(f"{name}.") for internal in (*_INTERNALS, *_MOVED))


def _internal_attribute(name: str) -> Any:
    if not name.startswith("_"):
        for home in map(import_module, ("danaus.actor", "danaus.mesh")):
            if name in home.__all__:
                return getattr(home, name)
    raise AttributeError(f"Danaus has no counterpart of Monarch's internal {name!r}")


def _ours(name: str) -> str | None:
    if name in _MOVED:
        return _MOVED[name]
    package, dot, rest = name.partition(".")
    return PACKAGES[package] + dot + rest if package in PACKAGES else None


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        ours = _ours(name)
        if ours is None:
            return None
        if not (_is_internal(name) if name.startswith("monarch._") else find_spec(ours)):
            return None
        return ModuleSpec(name, self, is_package=name not in _INTERNALS)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        if name in _INTERNALS:
            vars(placeholder)["__getattr__"] = _internal_attribute
        elif name in PACKAGES or name in _MOVED or not _is_internal(name):
            alias(name)


_importer = _Importer()


def activate() -> None:
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


def alias(name: str) -> None:
    """Called while `name` is being imported: the import then yields Danaus's module."""
    activate()
    sys.modules[name] = import_module(_ours(name) or name)
