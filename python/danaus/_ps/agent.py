"""Asking a host agent for its processes. The packets are those of src/host/protocol.h."""

import os
import socket
import struct
from dataclasses import dataclass

_HEADER = struct.Struct("<IIQQq")
_CREDENTIALS = struct.Struct("iII")
_MAGIC = 0x01484E44
_LIST, _LISTING, _LISTED = 0, 1, 2
_PACKET_BYTES = 64 << 10


@dataclass(frozen=True)
class Process:
    name: str
    pid: int  # 0 until it exists
    remark: str = ""
    node: int = 0  # 0 unless it is a proc
    owner_pid: int = 0


def _texts(body: bytes) -> list[str]:
    texts = []
    while body:
        end = 4 + int.from_bytes(body[:4], "little")
        texts.append(body[4 : end - 1].decode(errors="replace"))
        body = body[end:]
    return texts


def list_processes(address: str, timeout: float) -> list[Process]:
    """The agent itself, then its procs, templates and spares. Empty if it is gone or foreign."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
        agent.settimeout(timeout)
        if agent.connect_ex(address.replace("@", "\0", 1)):
            return []
        credentials = agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        agent_pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            return []
        found = [Process("host agent", agent_pid)]
        try:
            agent.send(_HEADER.pack(_MAGIC, _LIST, 0, 0, 0))
            while packet := agent.recv(_PACKET_BYTES):
                _, kind, node, owner_pid, pid = _HEADER.unpack_from(packet)
                if kind == _LISTED:
                    return found
                if kind == _LISTING:
                    name, remark = _texts(packet[_HEADER.size :])
                    found.append(Process(name, pid, remark, node, owner_pid))
        except OSError:
            pass
        return [Process("host agent", agent_pid, "not answering")]
