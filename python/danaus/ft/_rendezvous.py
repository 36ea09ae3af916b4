"""What a Manager needs from its replica's TCPStore and from its peers."""

import json
import os
import re
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta

from danaus import _collective
from danaus.ft.process_group import create_store_client

_CARD_BYTES = 1024


@dataclass(frozen=True)
class Identity:
    slot: int | None
    incarnation: int | None


def store_address(host: str | None, port: int | None) -> str | None:
    host, number = host or os.environ.get("MASTER_ADDR"), port or os.environ.get("MASTER_PORT")
    return f"{host}:{number}" if host and number else None


def identify(store: str | None, rank: int, ranks: int, timeout: timedelta) -> Identity:
    """Takes what `danaus launch` has set, or else has the replica's ranks agree."""
    slot, incarnation = (os.environ.get(f"DANAUS_{name}") for name in ("REPLICA", "INCARNATION"))
    replica = int(slot) if slot else None
    if incarnation or ranks == 1:
        return Identity(replica, int(incarnation) if incarnation else None)
    if store is None:
        raise ValueError("give store_addr and store_port, or set MASTER_ADDR and MASTER_PORT")
    # torchrun keeps its store across restarts, and one process may make several managers.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    client = create_store_client(f"{store}/danaus/{restarts}", timeout)
    key = f"incarnation/{client.add(f'managers/{rank}', 1)}"
    if rank == 0:
        client.set(key, str(secrets.randbits(62) + 1 if replica is None else time.time_ns()))
    return Identity(replica, int(client.get(key)))


def introduce(
    group: _collective.Group, store: str | None, name: str, rank: int, ranks: int
) -> tuple[str, list[int]]:
    """Gives a fresh prefix in one member's store, and the members' global ranks, for a process
    group that makes its own connections."""
    digits = re.search(r"\d*$", name)
    replica = int(digits.group() or 0) if digits else 0
    card = json.dumps([store, secrets.token_hex(8), replica * ranks + rank])
    received = [bytearray(_CARD_BYTES) for _ in range(group.size)]
    group.allgather(card.encode().ljust(_CARD_BYTES), received, inline=True).wait()
    cards = [json.loads(data) for data in received]
    host, nonce, _ = cards[rank % len(cards)]
    if host is None:
        raise ValueError("this process group needs a store: set MASTER_ADDR and MASTER_PORT")
    return f"{host}/torchft/{nonce}/{rank}", [global_rank for *_, global_rank in cards]
