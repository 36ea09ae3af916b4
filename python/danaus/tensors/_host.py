"""The actor that keeps one controller's tensors in a proc.

It only hands batches to lanes, so it can always answer the other procs.
"""

from __future__ import annotations

import os
import pickle
import time
from typing import Any

from danaus import _settings
from danaus.actor import Actor, ActorMesh, Future, Point, Port, context, endpoint
from danaus.actor._definition import Interface
from danaus.actor._members import Members
from danaus.mesh import Shape
from danaus.tensors._kernels import note_own_seeds
from danaus.tensors._lane import Lane
from danaus.tensors._peers import Peers, Team, meetings

NOTHING = pickle.dumps([])


def _set_environment(point: Point, per_host: int) -> None:
    label = next((name for name in ("gpus", "gpu") if name in point), None)
    local_rank = point[label] if label else point.rank % per_host
    # A scheduler may have given this host's procs only some of its GPUs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible is not None else []
    os.environ.update(
        RANK=str(point.rank),
        WORLD_SIZE=str(point.extent.nelements),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(point.extent[label] if label else per_host),
        CUDA_VISIBLE_DEVICES=devices[local_rank % len(devices)] if devices else str(local_rank),
    )


class Host(Actor):
    def __init__(self, per_host: int) -> None:
        instance = context().actor_instance
        _set_environment(instance.rank, per_host)
        note_own_seeds()
        self._engine = instance._port.address[1]
        self._peers = Peers(instance.rank.rank, self._ask)
        self._lanes: dict[int, Lane] = {}
        self._serial = 0
        procs = instance.proc_mesh._members
        members = Members(self._engine, "procs", procs.name, procs.nodes, procs.extent, procs.owner)
        shape = Shape.from_extent(procs.extent)
        self._hosts: ActorMesh[Host] = ActorMesh(members, Interface(Host).methods(), shape)

    @endpoint(instrument=False)
    def address(self, team: Team) -> str:
        return self._peers.group(team).address

    @endpoint(explicit_response_port=True, instrument=False)
    def run(self, port: Port[Any], serial: int, stream: int, batch: bytes, asks: bool) -> None:
        """A batch comes again if the controller cannot tell whether it was sent."""
        batch, self._serial = batch if serial > self._serial else NOTHING, serial
        if stream not in self._lanes:
            self._lanes[stream] = Lane(stream, self._peers)
        self._lanes[stream].submit(batch, port, asks)

    def _ask(self, rank: int, team: Team) -> Future[str]:
        peer = self._hosts.slice(**Point(rank, self._hosts.extent))
        address: Future[str] = peer.address.call_one(team)
        return address

    def __cleanup__(self, exc: Exception | None) -> None:
        """Gives the lanes a while to finish, and then ends whatever they wait for."""
        for lane in self._lanes.values():
            lane.close()
        self._join_lanes()
        self._peers.close()
        meetings(self._engine).close()
        self._join_lanes()

    def _join_lanes(self) -> None:
        deadline = time.monotonic() + _settings.seconds("cleanup_timeout") / 3
        for lane in self._lanes.values():
            lane.join(max(0, deadline - time.monotonic()))
