def scan(text: bytes, offset: int, origin: float, /) -> tuple[int, tuple[bytes, ...]]:
    """Reads some of the whole lines at `offset` that are commits in Danaus's own form.

    Gives the offset after them, and five arrays: as doubles, their times since `origin`, steps,
    tokens and losses (NaN for none); and in 64 bits, their replicas as masks.
    """
