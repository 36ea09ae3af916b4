"""Where a dashboard listens, and the token that it asks for."""

import os
import re
import secrets
import socket
from dataclasses import dataclass

from danaus import _extras
from danaus.errors import UsageError

TOKEN_VARIABLE = "DANAUS_DASHBOARD_TOKEN"


@dataclass(frozen=True)
class Access:
    listener: socket.socket
    token: str

    @classmethod
    def open(cls, port: int) -> "Access":
        """Listens on loopback; with port 0, on any that is free. Raises UsageError."""
        _extras.require("dashboard", "the dashboard")
        token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
        if not re.fullmatch(r"[A-Za-z0-9._~-]{16,256}", token):
            raise UsageError(f"{TOKEN_VARIABLE} must be 16 to 256 letters, digits or any of ._~-")
        try:
            return cls(socket.create_server(("127.0.0.1", port)), token)
        except (OSError, OverflowError) as error:
            why = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise UsageError(f"the dashboard cannot listen on port {port}: {why}") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.listener.getsockname()[1]}/?token={self.token}"
