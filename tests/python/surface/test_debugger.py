"""`breakpoint()` in an endpoint, and `danaus debug`."""

import os
import re
import signal
import subprocess
import sys

import pytest

from contract.programs import finish_program, start_program
from danaus.actor import Actor, current_rank, endpoint, this_host
from danaus.debugger import _ranks, _socket
from danaus.mesh import Extent, Point
from waiting import PATIENCE, wait_until


def debug(*arguments, commands=()):
    return subprocess.run(
        [sys.executable, "-m", "danaus", "debug", *arguments],
        input="".join(f"{command}\n" for command in commands),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class Debuggee:
    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def start(self, program, parked, **constants):
        env = {"MONARCH_DEBUG_SERVER_PORT": str(os.getpid()), "PYTHONBREAKPOINT": ""}
        self.process = start_program(program, self.folder, env, **constants)

        def announcements():
            stderr = (self.folder / "stderr").read_text()
            assert self.process.poll() is None, stderr
            ports = re.findall(r"`danaus debug --port (\d+)`", stderr)
            return ports if len(ports) == parked else None

        self.port = wait_until(announcements, "the actors to park")[0]

    def type(self, *commands):
        result = debug("--port", self.port, commands=commands)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def output(self):
        return finish_program(self.process, self.folder).stdout


@pytest.fixture
def debuggee(tmp_path):
    debuggee = Debuggee(tmp_path)
    yield debuggee
    if debuggee.process:
        debuggee.process.kill()
        debuggee.process.wait()


def four_parked_actors():
    class Scaler(Actor):
        @endpoint
        def scale(self):
            value = current_rank().rank
            breakpoint()
            value *= 10
            return value

    procs = this_host().spawn_procs({"hosts": 2, "gpus": 2})
    print(procs.spawn("scaler", Scaler).scale.call().get().values())


def test_list_attach_cast_and_continue(debuggee):
    debuggee.start(four_parked_actors, parked=4)
    table = debuggee.type("list", "quit")
    assert re.search(r"scaler +2 +\{'hosts': 1/2, 'gpus': 0/2\} +\S+ +Scaler.scale +\d+", table)

    source = (debuggee.folder / "program.py").read_text().splitlines()
    last_line = source.index("        return value") + 1
    to_the_end = f"until {last_line}"
    attached = debuggee.type(
        "attach scaler 1", "list", "value = 7", to_the_end, "p value + 1", "detach"
    )
    assert "\t        value = current_rank().rank\n" in attached
    assert "(scaler 1) 71\n" in attached

    cast = debuggee.type(
        "cast scaler ranks(hosts=1) p value * 111",
        "cast scaler ranks(0) continue",
        *("a scaler 2", to_the_end, "next", "next"),
        "list",
    )
    assert "[scaler 2] 222\n[scaler 3] 333\n" in cast
    after_the_end = cast.partition("The endpoint of scaler 2 has ended.")[2]
    assert re.findall(r"scaler +(\d)", after_the_end) == ["1", "3"]

    assert "Breakpoint 1" in debuggee.type(f"cast scaler ranks(3) break {last_line}", "continue")
    assert debuggee.output() == "[0, 70, 20, 30]\n"


def test_mistakes_at_the_prompt_are_explained(debuggee):
    debuggee.start(four_parked_actors, parked=4)
    mistakes = ("attach scaler 9", "cast scaler ranks(x) p 1", "dance", "a scaler 0", "interact")
    output = debuggee.type(*mistakes, "detach", "", "help", "c")
    assert "No actor 'scaler' is parked at 9" in output
    assert "'x' is neither an index nor" in output
    assert "'dance' is not a command" in output
    assert "interact is not offered" in output
    assert debuggee.output() == "[0, 10, 20, 30]\n"


def test_another_user_is_turned_away(debuggee):
    # Not even root can, in some containers.
    become = "import os; os.setuid(65533 if os.getuid() == 65534 else 65534)"
    if subprocess.run([sys.executable, "-c", become], capture_output=True).returncode:
        pytest.skip("this process cannot act as another user")
    debuggee.start(four_parked_actors, parked=4)
    stranger = (
        f"import socket; {become}; connection = socket.socket(socket.AF_UNIX); "
        f"connection.connect({_socket._address(debuggee.port)!r}); print(connection.recv(99))"
    )
    assert subprocess.check_output([sys.executable, "-c", stranger], timeout=PATIENCE) == b"b''\n"


def test_an_exception_after_a_breakpoint_opens_a_post_mortem_on_shipped_source(debuggee):
    def program():
        import linecache

        # As in a notebook, only this process has the source.
        cell = "def invert(divisor):\n    breakpoint()\n    return 1 / divisor\n"
        linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(True), "<cell 1>")
        exec(compile(cell, "<cell 1>", "exec"), globals())

        class Divider(Actor):
            @endpoint
            async def run(self, function):
                return function(0)

        divider = this_host().spawn_procs().spawn("divider", Divider)
        error = divider.run.call_one(globals()["invert"]).exception()
        print(type(error.exception).__name__)

    debuggee.start(program, parked=1)
    output = debuggee.type("attach divider 0", "list", "continue", "p divisor + 5", "continue")
    before, _, after = output.partition("Post-mortem")
    assert "def invert(divisor):" in before
    assert "ZeroDivisionError" in before
    assert "(divider 0) 5\n" in after
    assert debuggee.output() == "ZeroDivisionError\n"
    assert (debuggee.folder / "stderr").read_text().count("\n") == 1


def test_the_death_of_an_attached_actor_ends_the_attachment(debuggee):
    def program():
        import danaus.actor

        class Parking(Actor):
            @endpoint
            def park(self):
                breakpoint()

        danaus.actor.unhandled_fault_hook = print
        this_host().spawn_procs().spawn("parking", Parking).park.broadcast()
        signal.sigwait([])

    debuggee.start(program, parked=1)
    output = debuggee.type("attach parking 0", "import os; os._exit(1)", "list")
    assert "has ended.\ndanaus> No actor is parked." in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--port", str(10**9 + os.getpid())], "no program of yours has hit a breakpoint"),
        (["--host", "elsewhere.invalid"], "run this command on elsewhere.invalid"),
    ],
    ids=["no program", "another host"],
)
def test_debug_says_why_it_cannot_connect(arguments, message):
    result = debug(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("spec", "ranks"),
    [
        ("3", [3]),
        ("0, 1", [0, 1]),
        ("2:7:2", [2, 4, 6]),
        (":2,6:", [0, 1, 6, 7]),
        ("host=2:4, gpu=1", [5, 7]),
        ("host=(0,3),gpu=0", [0, 6]),
        ("rack=0", []),
    ],
)
def test_rank_specs(spec, ranks):
    selects, extent = _ranks.parse(spec), Extent(["host", "gpu"], [4, 2])
    assert [rank for rank in range(8) if selects(Point(rank, extent))] == ranks


@pytest.mark.parametrize("spec", ["", "-1", "0:4:0", "1,", "1, gpu=0", "gpu="])
def test_bad_rank_specs(spec):
    with pytest.raises(ValueError):
        _ranks.parse(spec)
