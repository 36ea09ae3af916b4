"""A proc's main function: from the template, through the fork, to serving the root."""

from __future__ import annotations

import asyncio
import gc
import importlib
import inspect
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Awaitable

from danaus import _actor, _settings
from danaus.actor import _main_thread, _shelter
from danaus.actor._addresses import is_tcp
from danaus.actor._errors import ActorError, whereabouts
from danaus.actor._future import Promise, in_thread
from danaus.actor._launcher import GATEWAY
from danaus.actor._proc_mesh import Papers
from danaus.actor._process import Process
from danaus.actor._watchdog import Vigil
from danaus.mesh import Point

# Imports make little garbage, and looking for it takes a fifth of torch's and transformers' time.
_IMPORT_THRESHOLD = 500_001


def _preload(modules: str = "", *path: str) -> None:
    sys.path[:0] = path
    usual = gc.get_threshold()
    gc.set_threshold(_IMPORT_THRESHOLD)
    for module in filter(None, modules.split(",")):
        importlib.import_module(module)
    if (chosen := gc.get_threshold())[0] == _IMPORT_THRESHOLD:
        gc.set_threshold(usual[0], *chosen[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # The collector would otherwise write to every object, and so copy every page in each proc.
    gc.freeze()


def _become_new() -> None:
    """Mends what a fork copied from the template."""
    variables = dict(entry.partition(b"=")[::2] for entry in _actor.environment())
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update({k: v for k, v in variables.items() if k and os.environb.get(k) != v})
    time.tzset()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


async def _wait(awaitable: Awaitable[object]) -> None:
    await awaitable


def _start_bootstrap(process: Process, pickled: bytes) -> None:
    done = process.bootstrapped = Promise[None]()

    def fail(error: BaseException) -> None:
        heading = f"The bootstrap of {process.root} {whereabouts()} failed."
        done.complete(None, ActorError(error, heading))

    def give_up(cause: str, stack: str) -> None:
        fail(TimeoutError(f"{cause}\n{stack}"))

    vigil = Vigil("loading it", "mesh_proc_spawn_max_idle", give_up)

    def run() -> None:
        vigil.enter(threading.get_ident())
        try:
            function = pickle.loads(pickled)
            if vigil.end():
                if inspect.isawaitable(result := function()):
                    asyncio.run(_wait(result))
                done.complete(None)
        except BaseException as error:
            vigil.end()
            fail(error)

    process.watchdog.add(vigil)
    in_thread(run)


def main() -> None:
    _shelter.enter()
    _preload(*sys.argv[2:])
    _actor.serve_template()
    birth = _actor.birth()
    if birth is None:
        sys.exit("this command runs a proc, and only a Danaus host agent can start it")
    node_id, listener, payload = birth
    _become_new()
    _shelter.exclude_forks()

    (gateway,) = GATEWAY.unpack_from(payload)
    papers: Papers = pickle.loads(payload[GATEWAY.size :])
    sys.argv = papers.argv
    # Another interpreter must find its own standard library and packages first.
    path = (papers.path, sys.path) if papers.prefix == sys.prefix else (sys.path, papers.path)
    sys.path[:] = dict.fromkeys([*path[0], *path[1]])
    _settings.overrides.update(papers.settings)

    members = papers.procs._members
    rank = members.nodes.index(node_id)
    node = _actor.Node(f"{members.name}[{rank}]", node_id, listener, papers.controller, gateway)
    hosts = papers.procs._hosts
    host = hosts._shape._ranks[papers.procs._host_of(rank)]
    if is_tcp(hosts._attachment.address(host)):
        hosts._attachment.learn(host, gateway)
    point = Point(rank, members.extent)
    process = Process(node, papers.controller, papers.procs, point, members.chain(rank))
    process.install()

    def start() -> None:
        if bootstrap := papers.bootstrap:
            _start_bootstrap(process, bootstrap)
        process.start()

    _main_thread.serve(start)
