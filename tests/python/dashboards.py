"""Starts dashboards, and asks them as a client would."""

import contextlib
import http.client
import re
import subprocess
import sys
from urllib.parse import urlsplit

from running import die_with_parent


class Client:
    def __init__(self, text):
        """From what Danaus printed."""
        self.url, self.token = re.search(r"Dashboard: (\S+token=(\S+))", text).groups()
        self.port = urlsplit(self.url).port

    def ask(self, path, method="GET", **headers):
        """Gives the status and the body. A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        sent = {name.replace("_", "-"): text for name, text in headers.items() if text is not None}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, headers=sent)
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def danaus_serving(*words, **options):
    command = [sys.executable, "-m", "danaus", *map(str, words)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_parent, **options
    ) as process:
        try:
            client = Client(process.stdout.readline())
            client.process = process
            yield client
        finally:
            process.kill()


def danaus(*words, **options):
    command = [sys.executable, "-m", "danaus", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)
