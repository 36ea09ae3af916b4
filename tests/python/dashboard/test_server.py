"""Whom the dashboard answers, and with what."""

import json
import os
import signal
import socket

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dashboards import danaus, danaus_serving
from fake_runs import eventful, write_run
from running import is_gone
from waiting import wait_until

ROUTES = [
    ("GET", "/"),
    ("GET", "/metrics"),
    ("GET", "/api/run"),
    ("GET", "/api/failures/0"),
    ("POST", "/api/kill/0/1"),
    ("GET", "/nothing"),
]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("dashboard") / "secret-run", eventful(4, 55, 10))


@pytest.fixture(scope="module")
def client(out):
    with danaus_serving("dashboard", out) as started:
        yield started


@pytest.mark.parametrize(("method", "path"), ROUTES)
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": None}, 401),
        ({"Authorization": "Bearer wrong-ü"}, 401),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Sec_Fetch_Site": "same-site"}, 403),
    ],
)
def test_a_stranger_gets_nothing(client, method, path, headers, status):
    answer = client.ask(path, method, **headers)
    assert answer[0] == status
    assert len(answer[1]) < 80


def test_the_token_in_the_address_opens_only_the_page(client):
    assert client.ask(f"/?token={client.token}", Authorization=None)[0] == 200
    assert client.ask(f"/api/run?token={client.token}", Authorization=None)[0] == 401


def test_it_listens_on_loopback_alone(client):
    listening = [c for c in psutil.Process(client.process.pid).net_connections() if not c.raddr]
    assert [connection.laddr for connection in listening] == [("127.0.0.1", client.port)]


def test_metrics_are_in_prometheus_form(client):
    families = text_string_to_metric_families(client.ask("/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    values = {sample.name: sample.value for sample in samples if not sample.labels}
    assert (values["danaus_step"], values["danaus_active_replicas"]) == (55, 4)
    assert (values["danaus_failures_total"], values["danaus_heals_total"]) == (5, 5)
    assert values["danaus_goodput_ratio"] == pytest.approx(1 - 5 * 4 / (54 * 4))
    assert sum(s.value for s in samples if s.name == "danaus_replica_failures_total") == 5


def test_a_run_that_is_over_kills_nothing(client):
    assert client.ask("/api/kill/0/1", "POST") == (409, "The run is over.\n")
    assert client.ask("/api/failures/5")[0] == 404


def test_ctrl_c_ends_it_quietly(out):
    token = {"DANAUS_DASHBOARD_TOKEN": "a-token-for-prometheus"}
    with danaus_serving("dashboard", out, env=os.environ | token) as client:
        assert client.ask("/metrics", Authorization="Bearer a-token-for-prometheus")[0] == 200
        client.process.send_signal(signal.SIGINT)
        assert client.process.wait(60) == 0


def test_mistakes_are_named(out, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "already in use": danaus("dashboard", out, "--port", taken.getsockname()[1]),
            "has no events.jsonl": danaus("dashboard", tmp_path),
            "must be 16 to 256": danaus(
                "dashboard", out, env=os.environ | {"DANAUS_DASHBOARD_TOKEN": "short"}
            ),
            "must end in .html": danaus("report", out, "--out", out / "events.jsonl"),
            "cannot write": danaus("report", out, "--out", tmp_path / "no" / "report.html"),
        }
    for text, done in mistakes.items():
        assert done.returncode == 2
        assert text in done.stderr


PROGRAM = """
import sys
from danaus.actor import Actor, endpoint, this_host

class Fragile(Actor):
    @endpoint
    def fall(self):
        raise ZeroDivisionError("told to fail")

class Owner(Actor):
    @endpoint
    def begin(self):
        self.child = this_host().spawn_procs().spawn("fragile", Fragile)
        self.child.fall.broadcast()

    def __supervise__(self, failure):
        return True

owner = this_host().spawn_procs().spawn("keeper", Owner)
owner.begin.call_one().get()
sys.stdin.read()
"""


def test_a_program_shows_its_tree_and_its_failures(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    words = ("run", "--dashboard", "program.py")
    with danaus_serving(*words, cwd=tmp_path, stdin=-1) as client:

        def shown():
            run = json.loads(client.ask("/api/run")[1])
            return run["failures"] and "keeper[0]" in run["program"] and run

        (failure,) = wait_until(shown)["failures"]
        assert "fragile" in failure["who"]
        assert "in fall" in json.loads(client.ask("/api/failures/0")[1])["traceback"]
        family = psutil.Process(client.process.pid).children()
        client.process.stdin.close()
        assert client.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, family)))
