"""The dashboard's HTTP server."""

import asyncio
import hmac
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from danaus._text import printable
from danaus.dashboard import metrics
from danaus.dashboard.access import Access
from danaus.dashboard.document import document
from danaus.dashboard.history import History
from danaus.dashboard.summary import Json, details, summarize
from danaus.errors import UsageError
from danaus.replicas import requests

# Any port, since a tunnel may change it. Another name could be a stranger's, pointed at loopback.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_SURVEY_SECONDS = 1.0

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Routes:
    def __init__(self, history: History, token: str, program: int | None) -> None:
        self._history, self._token, self._program = history, token.encode(), program

    @web.middleware
    async def guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        own_origin = request.headers.get("Origin", f"http://{host}") == f"http://{host}"
        # A link to the page may be followed from anywhere.
        follows_link = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
        own_site = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        if not (_OWN_HOST.fullmatch(host) and own_origin and (own_site or follows_link)):
            raise web.HTTPForbidden(text="This dashboard answers only its own page.\n")
        given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path == "/":
            given = request.query.get("token", given)
        if not hmac.compare_digest(given.encode(errors="replace"), self._token):
            raise web.HTTPUnauthorized(
                text="Open the address that Danaus printed, with its token.\n",
                headers={"WWW-Authenticate": "Bearer"},
            )
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(text=document(), content_type="text/html")

    async def run(self, request: web.Request) -> web.Response:
        self._history.update()
        summary = summarize(self._history)
        if self._program:
            summary |= await asyncio.to_thread(_survey, self._program)
        return web.json_response(text=json.dumps(summary, separators=(",", ":")))

    async def failure(self, request: web.Request) -> web.Response:
        try:
            return web.json_response(details(self._history, int(request.match_info["number"])))
        except IndexError:
            raise web.HTTPNotFound(text="The run has no such failure.\n") from None

    async def kill(self, request: web.Request) -> web.Response:
        replica, incarnation = (int(request.match_info[key]) for key in ("replica", "incarnation"))
        if not requests.is_heard(self._history.out):
            raise web.HTTPConflict(text="The run is over.\n")
        if replica not in self._history.replicas:
            raise web.HTTPNotFound(text=f"The run has no replica {replica}.\n")
        try:
            requests.ask_to_kill(self._history.out, replica, incarnation)
        except OSError as error:
            raise web.HTTPConflict(text=f"The run cannot be asked: {error.strerror}.\n") from None
        return web.Response(status=202)

    async def metrics(self, request: web.Request) -> web.Response:
        self._history.update()
        body = metrics.exposition(self._history)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _survey(pid: int) -> Json:
    """For a program that is no training run: its actors, as `danaus ps` shows them."""
    from danaus._ps import procfs, survey, tree

    with suppress(OSError, UsageError):
        program = survey.survey(pid, procfs.Listeners(), _SURVEY_SECONDS)
        return {"live": True, "program": printable(tree.draw(program))}
    return {}


async def serve(
    history: History, access: Access, until: Awaitable[object], program: int | None = None
) -> None:
    routes = _Routes(history, access.token, program)
    application = web.Application(middlewares=[routes.guard], client_max_size=1024)
    application.add_routes(
        [
            web.get("/", routes.page),
            web.get("/metrics", routes.metrics),
            web.get("/api/run", routes.run),
            web.get("/api/failures/{number:[0-9]{1,9}}", routes.failure),
            web.post("/api/kill/{replica:[0-9]{1,9}}/{incarnation:[0-9]{1,18}}", routes.kill),
        ]
    )
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, access.listener).start()
        history.update()
        await until
    finally:
        await runner.cleanup()
