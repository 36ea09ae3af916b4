"""The exceptions that the C runtime's status codes become."""


class DanausError(RuntimeError):
    """A failure in the runtime."""


class FullError(DanausError):
    """A bounded queue has no room."""


class TooBigError(DanausError):
    """Something is past a size limit."""


class ClosedError(DanausError):
    """This end was closed or stopped."""


class PeerError(DanausError):
    """The other end is dead or cannot be reached."""


class AbortedError(DanausError):
    """An operation was abandoned, and its inputs are intact."""


class ProtocolError(DanausError):
    """A peer sent something malformed or damaged."""


class AuthenticationError(DanausError):
    """A peer could not be authenticated."""


class FencedError(DanausError):
    """This incarnation of a replica is no longer a member."""


class UsageError(Exception):
    """A command's flags or input are wrong. It prints the message and exits with status 2."""


# In the order of danaus_status, from 1.
_BY_STATUS: tuple[type[Exception], ...] = (
    ValueError,
    MemoryError,
    OSError,
    TimeoutError,
    InterruptedError,
    FullError,
    TooBigError,
    ClosedError,
    PeerError,
    AbortedError,
    ProtocolError,
    AuthenticationError,
    FencedError,
    KeyError,
    IndexError,
)


def from_status(status: int, message: str) -> Exception:
    return _BY_STATUS[status - 1](message)
