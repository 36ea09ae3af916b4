"""Singleton actors, which live in the client's process."""

from __future__ import annotations

import threading
from operator import itemgetter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from danaus.actor import _actor_mesh
from danaus.actor._actor_mesh import ActorMesh
from danaus.actor._definition import Actor
from danaus.actor._errors import ActorError, SupervisionError
from danaus.actor._future import Future
from danaus.actor._members import Callee, Replies
from danaus.actor._proc_mesh import client_proc
from danaus.actor._process import Process, ask, process

A = TypeVar("A", bound=Actor)

_lock = threading.Lock()
_controllers: WeakKeyDictionary[Process, dict[str, ActorMesh[Any]]] = WeakKeyDictionary()


def _get_or_spawn(name: str, cls: type[A], args: Any, kwargs: Any) -> ActorMesh[A]:
    client = process()
    with _lock:
        meshes = _controllers.setdefault(client, {})
        if name not in meshes:
            root = client.root
            mesh = _actor_mesh.spawn(root, root.proc, name, cls, args, kwargs, supervised=False)
            meshes[name] = mesh.slice()
    if failure := meshes[name]._members.ended.get(0):
        raise ActorError(SupervisionError(failure.report), f"The controller {name} has failed.")
    return meshes[name]


def get_or_spawn_controller(name: str, Class: type[A], *args: Any, **kwargs: Any) -> Future[A]:
    """The program's one actor of that name. The first request constructs it."""
    controller = process().controller
    call = ask((controller,), _get_or_spawn, name, Class, args, kwargs)
    callee = Callee(client_proc(controller)._members, "get_or_spawn_controller")
    return Replies(call, callee, itemgetter(0))
