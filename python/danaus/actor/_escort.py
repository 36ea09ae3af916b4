"""Arguments that cannot travel in a message, because they already live beside the receiver.

Distributed tensors are such. Pickling one raises `NeedsEscort`, so other calls pay nothing for
looking. The message then carries an escort in place of all its arguments, and the receiver lets
the escort make the call.
"""

from collections.abc import Callable
from typing import Any, Protocol


class NeedsEscort(TypeError):
    pass


class Escort(Protocol):
    def call(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> Any: ...
    async def call_async(self, method: Callable[..., Any], leading: tuple[Any, ...]) -> Any: ...


def call(method: Callable[..., Any], *args: Any) -> Any:
    """The escort comes last, after the port of an endpoint that takes one."""
    escort: Escort = args[-1]
    return escort.call(method, args[:-1])


async def call_async(method: Callable[..., Any], *args: Any) -> Any:
    escort: Escort = args[-1]
    return await escort.call_async(method, args[:-1])
