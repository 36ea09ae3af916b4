"""include/danaus/actor.h and host.h, as objects. Timeouts are in seconds; None is no limit.

A wait may end early, on a signal or `Port.interrupt`, so callers repeat it.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, final

Address: TypeAlias = tuple[int, int]  # node, port
Cause: TypeAlias = tuple[int, bytes, bytes]  # kind, text, detail

ROOT_PORT: int
# What to receive.
MAIL: int
SIGNALS: int
ANY: int
# Kinds of message.
MESSAGE: int
SPAWN: int
STOP: int
FAILURE: int
UNDELIVERED: int
READY: int
# Kinds of cause.
STOPPED: int
FAILED: int
DIED: int
UNREACHABLE: int
# Bits of a reply's tag.
REPLY_ERROR: int
REPLY_UNRANKED: int
# Tags of the messages to `Node.proc_events`.
PROC_STARTED: int
PROC_ENDED: int
PROC_STDOUT: int
PROC_STDERR: int
PROC_STOPPING: int

def set_codec(
    plain_dumps: Callable[[Any, int], bytes],
    dumps: Callable[[Any], list[Any]],
    loads: Callable[..., Any],
    /,
) -> None:
    """`dumps` gives a pickle and its out-of-band buffers. Small built-in values bypass it."""

def reserve() -> tuple[int, int]:
    """The id and the listener of a node to come."""

def birth() -> tuple[int, int, bytes] | None:
    """This proc's id, listener and payload."""

def serve_template() -> None:
    """Returns in each proc that is forked from this process."""

def environment() -> list[bytes]:
    """The C library's environment, which `os.environ` copied only at the start."""

def activity() -> int:
    """A number that changes whenever another thread of this process, or a subprocess, runs."""

def pump_out(port: Port, fd: int, to: Address, /) -> None:
    """Sends what the socket receives, until it ends."""

def pump_in(port: Port, fd: int, /) -> None:
    """Writes what `pump_out` sends to the socket, until that ends or the port gets a signal."""

def raise_in_thread(thread: int, error: type[BaseException], /) -> None: ...
def fail_at_exit() -> None:
    """Makes the exit status 1, once the interpreter has finished."""

@final
class Node:
    def __new__(
        cls, name: str, id: int = 0, listener: int = -1, controller: int = 0, gateway: int = 0, /
    ) -> Node: ...
    @property
    def id(self) -> int: ...
    @property
    def root(self) -> Port: ...
    @property
    def proc_events(self) -> Port:
        """Each has three parts: the proc and a number, as two uint64, and two byte strings."""

    def configure(
        self,
        mailbox_bytes: int,
        message_bytes: int,
        delivery_timeout: float,
        stop_timeout: float,
        exit_timeout: float,
        host_timeout: float = ...,
    ) -> None: ...
    def close(self, timeout: float, /) -> None:
        """Kills the procs that are left, and disconnects."""

    def open_port(self) -> Port: ...
    def mesh_id(self) -> int: ...
    def adopt(self, owner: Port, proc: int, mesh: int, rank: int, /) -> None: ...
    def proc_ended(self, proc: int, cause: Cause, /) -> None: ...
    def inspect(self, node: int, /) -> Call: ...
    # include/danaus/network.h
    @property
    def gateway(self) -> int: ...
    def reserve(self) -> tuple[int, int]:
        """The id and the listener of a proc to come on this machine."""

    def listen(
        self,
        address: str,
        advertised: str | None = None,
        fd: int = -1,
        key_file: str | None = None,
        trust_all: bool = False,
    ) -> str:
        """Gives the HOST:PORT that others dial."""

    def new_host(self) -> int: ...
    def locate(
        self,
        host: int,
        address: str,
        timeout: float,
        key_file: str | None = None,
        trust_all: bool = False,
    ) -> int:
        """One attempt, which blocks. Gives the id of the node that listens there."""

    def abandon_host(self, host: int, reason: str, /) -> None: ...
    def proc_id(self, host: int, /) -> int: ...
    def claim(self, proc: int, /) -> int:
        """Gives the listener."""

    def watch(self, node: int, /) -> Call: ...
    def traffic(self) -> dict[str, int]:
        """The fields of danaus_traffic."""

    def start_proc(
        self,
        listener: int,
        id: int,
        name: str,
        program: bytes,
        argv: tuple[bytes, ...],
        env: tuple[bytes, ...],
        cwd: bytes | None,
        template_key: bytes | None,
        payload: bytes,
        cpus: str | None,
        cpu_nodes: str | None,
        memory_nodes: str | None,
        output_path: bytes | None,
        tail_lines: int,
        forward_output: bool,
        start_idle_ns: int,
        frozen_ns: int,
        owner_frozen_ns: int,
    ) -> None: ...
    def end_proc(self, proc: int, grace_ns: int, /) -> None: ...
    def kill_proc(self, proc: int, cause: bytes, /) -> None:
        """Unlike `end_proc`, this is a fault."""

    def fate(self, node: int, port: int, /) -> Cause | None: ...
    def dismiss_agent(self) -> None:
        """Ends the agent and all below it, with no events. The next proc starts another."""

    def stream_output(self, proc: int, on: bool, window_ns: int, /) -> None: ...
    def flush_output(self, timeout: float, /) -> bool: ...
    def agent_pid(self) -> int: ...

@final
class Port:
    @property
    def address(self) -> Address: ...
    @property
    def node(self) -> Node: ...
    def receive(self, what: int, timeout: float | None, /) -> Message | None:
        """Raises ClosedError once the actor has ended or the node is closed."""

    def wait(self, timeout: float | None, /) -> bool:
        """Whether there is mail, or never will be."""

    def serve(
        self,
        handlers: Mapping[bytes, tuple[Any, ...]],
        enter: Callable[[Any], object],
        tracer: str,
        debug_sessions: Mapping[Any, Any],
        debug_ended: Callable[[None], None],
        /,
    ) -> tuple[Message | None, BaseException | None]:
        """Answers calls whose header is in `handlers`, unless the module `tracer` is loaded.

        A handler begins with the method, the context to give to `enter`, and the method's name.
        Returns the first other message, or the first call that raised and its exception.
        """

    def interrupt(self) -> None: ...
    def watch(self, fd: int, /) -> None: ...
    def notify(self, target: Port, tag: int, /) -> None: ...
    def wind_down(self, failure: Cause | None, /) -> Call: ...
    def finish(self, failure: Cause | None, /) -> None: ...
    def set_activity(self, name: str | None, /) -> None: ...

@final
class Message:
    @property
    def kind(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def sender(self) -> Address: ...
    @property
    def reply_to(self) -> Address | None: ...
    @property
    def cause(self) -> Cause: ...
    @property
    def actor(self) -> Port: ...
    def part(self, index: int, /) -> bytes: ...
    def load(self, first: int, /) -> Any:
        """The value whose pickle is part `first`, or None if there is no such part."""

    def reply(self, value: object, /) -> None: ...
    def reply_error(self, error: BaseException, /) -> None: ...

@final
class Call:
    @property
    def node(self) -> Node: ...
    @property
    def arrived(self) -> int:
        """How many replies the last wait that returned True found."""

    def wait(self, timeout: float | None, replies: int = ..., /) -> bool:
        """Whether that many replies (by default all) have come, or never will."""

    def notify(self, target: Port, tag: int, replies: int = ..., /) -> None: ...
    def values(self) -> list[Any] | None:
        """The replies by rank, or None if one is missing. Raises the lowest rank's error."""

    def reply(self, index: int, /) -> Message | None:
        """By order of arrival."""

    def failure(self) -> tuple[int, Cause] | None:
        """The node of the member that ended, and why."""

@final
class Route:
    """One port on some nodes. Each message begins with `header`, if given."""

    def __new__(cls, nodes: tuple[int, ...], port: int, header: bytes = ..., /) -> Route: ...
    def call(self, sender: Port, value: object, /) -> Call: ...
    def spawn(self, owner: Port, value: object, name: str, /) -> Call: ...
    def stop(self, sender: Port, reason: str, /) -> Call: ...
    def send(
        self,
        sender: Port,
        value: object,
        first_rank: int = 0,
        tag: int = 0,
        quiet: bool = False,
        reply_to: Address = ...,
        /,
    ) -> None: ...
