"""Text from outside, on its way to a person."""


def printable(text: str) -> str:
    """Text from a user's data or exceptions must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
