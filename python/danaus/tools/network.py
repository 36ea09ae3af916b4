"""Choosing an address of this machine that other machines can reach."""

import ipaddress
import socket
from enum import Enum

__all__ = ["AddrType", "get_ipaddr"]


class AddrType(Enum):
    """A family of IP addresses. `Default` is IPv6 if the host has it, and otherwise IPv4."""

    Default = "default"
    IPv4 = "ipv4"
    IPv6 = "ipv6"


_FAMILIES = {
    AddrType.Default: (socket.AF_INET6, socket.AF_INET),
    AddrType.IPv4: (socket.AF_INET,),
    AddrType.IPv6: (socket.AF_INET6,),
}


def get_ipaddr(hostname: str, port: int, addr_type: AddrType = AddrType.Default) -> str:
    """An address of `hostname`. Link-local ones are passed over: only their own link has them."""
    for family in _FAMILIES[addr_type]:
        try:
            found = socket.getaddrinfo(hostname, port, family, socket.SOCK_STREAM)
        except socket.gaierror:
            continue
        for *_, (address, *_) in found:
            if not ipaddress.ip_address(address).is_link_local:
                return str(address)
    raise RuntimeError(f"{hostname} has no address of type {addr_type.name}")
