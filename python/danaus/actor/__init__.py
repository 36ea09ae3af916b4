"""Meshes of hosts, procs and actors, driven from one script and supervised as a tree."""

from danaus._debug_hook import debug_controller
from danaus._settings import ChannelTransport
from danaus._telemetry import get_meter, span, traced
from danaus.actor import config
from danaus.actor._actor_mesh import ActorMesh
from danaus.actor._channel import Channel, Port, PortReceiver
from danaus.actor._command import BootstrapCommand, default_bootstrap_cmd
from danaus.actor._context import (
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
    this_host,
    this_proc,
)
from danaus.actor._context import _in_actor as _in_actor
from danaus.actor._controllers import get_or_spawn_controller
from danaus.actor._deferred import returns_future
from danaus.actor._definition import Actor, concurrent_endpoint, endpoint
from danaus.actor._endpoint import Accumulator, Endpoint, as_endpoint, send
from danaus.actor._errors import ActorError, MeshFailure, SupervisionError, UndeliverableMessage
from danaus.actor._faults import unhandled_fault_hook
from danaus.actor._future import Future
from danaus.actor._host_mesh import HostMesh
from danaus.actor._ids import ProcId, Uid
from danaus.actor._main_thread import run_on_main_thread
from danaus.actor._proc_mesh import ProcMesh
from danaus.actor._process import shutdown_context
from danaus.actor._workers import (
    attach,
    attach_to_workers,
    enable_transport,
    hosts_from_config,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)
from danaus.mesh import Extent, Point, ValueMesh

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "BootstrapCommand",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcId",
    "ProcMesh",
    "SupervisionError",
    "Uid",
    "UndeliverableMessage",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "returns_future",
    "run_on_main_thread",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]
