"""Where the actor runtime meets the debugger, which is imported only at the first breakpoint."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from danaus.debugger._controller import DebugController
    from danaus.debugger._session import Session

# The invocations that have hit a breakpoint and not yet ended, by task or thread.
sessions: dict[object, Session] = {}

_outside_actors = sys.breakpointhook


def breakpointhook(*args: Any, **kwargs: Any) -> Any:
    """Parks the calling actor until `danaus debug` resumes it."""
    import os

    from danaus.actor import _in_actor

    caller = sys._getframe(1)
    chosen = os.environ.get("PYTHONBREAKPOINT")
    if _in_actor() and not chosen:
        from danaus.debugger._session import Session

        return Session.current().set_trace(caller)
    if chosen or _outside_actors is not sys.__breakpointhook__:
        return _outside_actors(*args, **kwargs)
    import pdb

    # The default hook would stop in this frame, and not in the caller's.
    return pdb.Pdb().set_trace(caller)


def invocation_ended(error: BaseException | None) -> None:
    """Ends this invocation's session, if it has one; after an error, with a post-mortem."""
    from danaus.debugger._session import Session

    Session.end_current(error)


def debug_controller() -> DebugController:
    """The one actor, in the client's process, that `danaus debug` talks to."""
    from danaus.actor import get_or_spawn_controller
    from danaus.debugger._controller import DebugController

    return get_or_spawn_controller("debug_controller", DebugController).get()
