"""Running a command on a mesh of hosts."""

from __future__ import annotations

import os
import selectors
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from danaus.actor import (
    Actor,
    Future,
    HostMesh,
    MeshFailure,
    SupervisionError,
    current_rank,
    endpoint,
    this_proc,
)
from danaus.actor._future import in_thread
from danaus.job import _checks
from danaus.job._waiting import JobError
from danaus.mesh import Point

_NEWS_SECONDS = 0.1
_NEWS_BYTES = 1 << 20
_LINE_BYTES = 1 << 16
_NOT_RUNNABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128


class _News(NamedTuple):
    out: bytes
    err: bytes
    status: int | None


@dataclass(frozen=True)
class _Order:
    words: list[str]
    env: dict[str, str]
    workdir: str | None
    output_dir: str | None
    per_host: Mapping[str, int] | None
    # The dimensions that were sliced away, each with its index and size.
    fixed: dict[str, tuple[int, int]]

    def place(self, point: Point) -> dict[str, tuple[int, int]]:
        return self.fixed | {label: (point[label], point.size(label)) for label in point}


class _Command(Actor):
    """The caller asks for the output, so a slow terminal holds up the command, as a pipe would."""

    def __init__(self, order: _Order) -> None:
        env = os.environ | order.env
        for label, (index, size) in order.place(current_rank()).items():
            for brand in ("DANAUS", "MONARCH"):
                env |= {f"{brand}_RANK_{label}": str(index), f"{brand}_SIZE_{label}": str(size)}
        is_python = order.words[0].endswith(".py") or order.words[0] == "-m"
        self._refusal: _News | None = None
        self._pipes = selectors.DefaultSelector()
        try:
            self._process = subprocess.Popen(
                [sys.executable, *order.words] if is_python else order.words,
                env=env,
                cwd=order.workdir,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
            text = f"danaus: {error.filename}: {error.strerror}\n"
            self._refusal = _News(b"", os.fsencode(text), status)
            return
        for index, pipe in enumerate((self._process.stdout, self._process.stderr)):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, index)

    @endpoint
    def news(self) -> _News:
        """The status comes with the last of the output, though a child may hold the pipes open."""
        if self._refusal:
            news, self._refusal = self._refusal, self._refusal._replace(err=b"")
            return news
        status = self._process.poll()
        read = [b"", b""]
        for key, _ in self._pipes.select(_NEWS_SECONDS if status is None else 0):
            # No pipe holds more, so one read after the end gets all.
            read[key.data] = os.read(key.fd, _NEWS_BYTES)
            if status is not None or not read[key.data]:
                self._pipes.unregister(key.fileobj)
        if status is not None and status < 0:
            status = _SIGNALLED - status
        return _News(read[0], read[1], status)


class _Lines:
    """Passes on whole lines, so that those of different procs do not mix."""

    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self._emit = emit
        self._held = b""

    def write(self, data: bytes, is_last: bool) -> None:
        data = self._held + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if is_last or len(data) - end > _LINE_BYTES:
            end = len(data)
        whole, self._held = data[:end], data[end:]
        if whole:
            self._emit(whole)


def _emit(target: BinaryIO, data: bytes) -> None:
    target.write(data)
    target.flush()


def _print(stream: TextIO, data: bytes) -> None:
    if hasattr(stream, "buffer"):
        stream.flush()
        _emit(stream.buffer, data)
    else:  # A notebook's streams take only text.
        print(data.decode(errors="replace"), end="", file=stream, flush=True)


class _Overseer(Actor):
    """Owns the procs, so that the loss of one is an error of the call and not of the program."""

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True

    @endpoint
    def run(self, hosts: HostMesh, order: _Order) -> int | str:
        """The highest status, or what went wrong."""
        procs = hosts.spawn_procs(order.per_host, name="exec")
        commands = procs.spawn("command", _Command, order)
        try:
            with ExitStack() as stack:
                outputs = _outputs(
                    order, [Point(n, procs.extent) for n in range(len(procs))], stack
                )
                while True:
                    news: list[_News] = list(commands.news.call().get().values())
                    for (out, err), each in zip(outputs, news, strict=True):
                        out.write(each.out, each.status is not None)
                        err.write(each.err, each.status is not None)
                    statuses = [each.status for each in news if each.status is not None]
                    if len(statuses) == len(news):
                        return max(statuses)
        except (SupervisionError, OSError) as error:
            return str(error)
        finally:
            procs.stop().exception()


def _outputs(order: _Order, points: list[Point], stack: ExitStack) -> list[list[_Lines]]:
    if order.output_dir is None:
        return [
            [_Lines(partial(_print, each)) for each in (sys.stdout, sys.stderr)] for _ in points
        ]
    files: dict[Path, BinaryIO] = {}
    outputs = []
    for point in points:
        key = "_".join(f"{label}_{index}" for label, (index, _) in order.place(point).items())
        folder = Path(order.output_dir.replace("$SUBDIR", key.replace("/", "_") or "host"))
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / "stdout.txt", folder / "stderr.txt"]
        files |= {path: stack.enter_context(path.open("wb")) for path in paths if path not in files}
        outputs.append([_Lines(partial(_emit, files[path])) for path in paths])
    return outputs


def _chosen(hosts: HostMesh, rank: int | None, point: Mapping[str, int] | None) -> dict[str, int]:
    if rank is None:
        return dict(point or {})
    if point is not None:
        raise ValueError("give either rank or point, not both")
    if not 0 <= rank < len(hosts):
        raise ValueError(f"there is no rank {rank} among {len(hosts)} hosts")
    return dict(Point(rank, hosts.extent))


def exec_command(
    host_mesh: HostMesh,
    cmd: Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Runs `cmd`, with no shell, in temporary procs, and gives the highest exit status.

    A leading `*.py` or `-m` runs in the hosts' Python. `rank` picks a host, and `point` indices of
    the hosts' dimensions or those of `per_host`. Output is printed here, or saved here as
    `stdout.txt` and `stderr.txt` in `output_dir`, where `$SUBDIR` stands for a proc's place.
    """
    if isinstance(cmd, str) or not cmd:
        raise ValueError(f"cmd is a list of words, such as ['ls', '-l'], not {cmd!r}")
    words = [os.fspath(word) for word in cmd]
    if any("\0" in word for word in words):
        raise ValueError(f"a command cannot hold a null character: {words}")
    local = _checks.mesh_sizes(per_host or {})
    if both := local.keys() & host_mesh.sizes.keys():
        raise ValueError(f"per_host repeats {sorted(both)}, which the hosts' dimensions use")
    sizes, chosen = host_mesh.sizes | local, _chosen(host_mesh, rank, point)
    for label, index in chosen.items():
        if not 0 <= index < sizes.get(label, 0):
            raise ValueError(f"there is no {label}={index} in a mesh of {sizes}")
    hosts = host_mesh.slice(**{label: n for label, n in chosen.items() if label not in local})
    order = _Order(
        words,
        _checks.environment(env),
        None if workdir is None else os.fspath(workdir),
        None if output_dir is None else os.path.abspath(output_dir),
        {label: size for label, size in local.items() if label not in chosen},
        {label: (index, sizes[label]) for label, index in chosen.items()},
    )
    overseer = this_proc().spawn("exec", _Overseer)
    outcome = overseer.run.call_one(hosts, order)

    def finish() -> int:
        try:
            status: int | str = outcome.get()
        finally:
            overseer.stop().exception()
        if isinstance(status, str):
            raise JobError(f"{words[0]} did not run to its end: {status}")
        return status

    return in_thread(finish)
