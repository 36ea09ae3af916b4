"""Runs programs written for torchrun on a mesh of procs. Nothing here makes a process group."""

import os
import runpy
import socket
import sys
from collections.abc import Sequence

from danaus import _link
from danaus.actor import Actor, ProcMesh, context, endpoint
from danaus.mesh import Point
from danaus.tools.network import AddrType, get_ipaddr

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


def _variables(point: Point, master_addr: str, master_port: int) -> dict[str, object]:
    world_size = point.extent.nelements
    local_size = point.extent.sizes[-1] if point.extent else 1
    group_rank, local_rank = divmod(point.rank, local_size)
    return {
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": master_port,
        "RANK": point.rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": group_rank,
        "GROUP_WORLD_SIZE": world_size // local_size,
        "ROLE_NAME": "rank",
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": world_size,
    }


def _set_variables(master_addr: str, master_port: int) -> None:
    variables = _variables(context().actor_instance.rank, master_addr, master_port)
    os.environ.update({name: str(value) for name, value in variables.items()})
    # Gloo would go by the host's name, which often stands for loopback or for nothing.
    if interface := _link.interface():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _link.interface_name(interface))


def _run_as_main(arguments: Sequence[str]) -> None:
    match arguments:
        case [] | ["-m"]:
            raise ValueError(f"expected [SCRIPT, ...] or ['-m', MODULE, ...], got {arguments!r}")
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest]:
            sys.argv = [script, *rest]
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")


class SPMDActor(Actor):
    """Gives its proc what torchrun would. The mesh's last dimension counts as the local one."""

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None) -> tuple[str, int]:
        """This machine's name, or its address, and a port that is free now.

        In a program that spans hosts it is the address at which the others reach this one, unless
        `use_ipaddr` asks for the other family. They may not know its name.
        """
        with socket.socket() as probe:
            probe.bind(("", 0))
            port: int = probe.getsockname()[1]
        if interface := _link.interface():
            family = AddrType.IPv6 if ":" in interface else AddrType.IPv4
            if use_ipaddr in (None, AddrType.Default, family):
                return interface, port
        host = socket.gethostname()
        return (host if use_ipaddr is None else get_ipaddr(host, port, use_ipaddr)), port

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        _set_variables(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Runs `[SCRIPT, ...]` or `["-m", MODULE, ...]` as `__main__`, inside the proc."""
        _set_variables(master_addr, master_port)
        try:
            _run_as_main(script_args)
        except SystemExit as end:
            # Left alone it would kill the actor, even after a script's `sys.exit(0)`.
            if end.code not in (None, 0):
                raise RuntimeError(f"the script exited with {end.code!r}") from end
        return True


def _spawn(proc_mesh: ProcMesh, master_addr: str | None, master_port: int | None) -> SPMDActor:
    if (master_addr is None) != (master_port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    return proc_mesh.spawn("spmd", SPMDActor)


def _first(actors: SPMDActor, proc_mesh: ProcMesh) -> SPMDActor:
    return actors.slice(**dict.fromkeys(proc_mesh.sizes, 0))


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Returns once every proc has torchrun's environment variables.

    Without an address and a port, the first proc gives its host's name, or with `use_ipaddr` or
    across hosts its address, and a free port.
    """
    actors = _spawn(proc_mesh, master_addr, master_port)
    if master_addr is None or master_port is None:
        first = _first(actors, proc_mesh)
        master_addr, master_port = first.get_host_port.call_one(use_ipaddr).get()
    actors.setup_env.call(master_addr, master_port).get()
    actors.stop().get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """`setup_torch_elastic_env`, as a coroutine."""
    actors = _spawn(proc_mesh, master_addr, master_port)
    if master_addr is None or master_port is None:
        first = _first(actors, proc_mesh)
        master_addr, master_port = await first.get_host_port.call_one(use_ipaddr)
    await actors.setup_env.call(master_addr, master_port)
    await actors.stop()
