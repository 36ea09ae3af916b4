"""Workers over TCP, on loopback. Each client is a script, since attaching changes its process."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import danaus
from contract.helpers import Gate, Worker, is_running, wait_for_exit
from contract.programs import finish_program, run_program, start_program
from danaus.actor import (
    Actor,
    SupervisionError,
    attach,
    attach_to_workers,
    enable_transport,
    endpoint,
    this_host,
)
from danaus.errors import AuthenticationError, PeerError, ProtocolError
from waiting import PATIENCE, wait_until

DANAUS = [sys.executable, "-m", "danaus"]


@pytest.fixture(autouse=True)
def _environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DANAUS_KEY_FILE", str(tmp_path / "key"))
    for limit in ("HOST_SPAWN_READY", "MESSAGE_DELIVERY", "STOP_ACTOR"):
        monkeypatch.setenv(f"DANAUS_{limit}_TIMEOUT", f"{PATIENCE}s")


@pytest.fixture
def start_worker():
    started = []

    def start(*flags, listen="tcp://127.0.0.1:0", **options):
        env = os.environ | {"DANAUS_HOST_ID": f"worker {len(started)}"}
        command = [*DANAUS, "worker", "--listen", listen, *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        worker = subprocess.Popen(command, env=env, **pipes, **options)
        started.append(worker)
        worker.address = worker.stdout.readline().strip()
        return worker

    yield start
    for worker in started:
        worker.kill()
        print(*worker.communicate())


@pytest.fixture
def closed_port():
    """Bound, so that nobody else takes it, and refusing."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def test_a_program_on_two_workers(start_worker, tmp_path):
    def program(addresses, agents_parents):
        import asyncio

        from danaus.spmd import setup_torch_elastic_env

        def where():
            return os.environ.get("DANAUS_HOST_ID")

        def spawn_on(hosts):
            procs = hosts.spawn_procs()
            places = procs.spawn("nested", Worker).run.call(where).get().values()
            procs.stop().get()
            return places

        def parent_of_agent():
            return int(Path(f"/proc/{this_host().agent_pid}/stat").read_text().split()[3])

        danaus.configure(enable_log_forwarding=True, tail_log_lines=7)
        hosts = attach_to_workers(workers=addresses)
        procs = hosts.spawn_procs({"gpus": 2}, name="far", env={"A": "b"}, log_dir="logs")
        actors = procs.spawn("actors", Worker)
        assert actors.run.call(where).get().values() == ["worker 0"] * 2 + ["worker 1"] * 2
        assert actors.pid.call().get().values() == procs.pids.get()
        assert actors.slice(gpus=0).run.call(parent_of_agent).get().values() == agents_parents

        last = actors.slice(hosts=1, gpus=1)
        assert last.run.call_one(os.getenv, "A").get() == "b"
        assert last.run.call_one(os.getcwd).get() == os.getcwd()
        assert last.run.call_one(danaus.get_global_config).get()["tail_log_lines"] == 7
        assert last.run.call_one(this_host).get() == hosts.slice(hosts=1)
        assert last.run.call_one(lambda: spawn_on(this_host())).get() == ["worker 1"]
        assert last.run.call_one(spawn_on, hosts).get() == ["worker 0", "worker 1"]
        assert last.run.call_one(spawn_on, this_host()).get() == [None]
        near = this_host().spawn_procs().spawn("near", Worker)
        assert near.run.call_one(spawn_on, hosts).get() == ["worker 0", "worker 1"]
        assert near.run.call_one(os.getenv, "DANAUS_INTERFACE").get() == "127.0.0.1"
        assert last.run.call_one(lambda: near.run.call_one(where).get()).get() is None

        setup_torch_elastic_env(procs)
        names = ("MASTER_ADDR", "GROUP_RANK", "GLOO_SOCKET_IFNAME")
        assert last.run.call_one(lambda: [*map(os.getenv, names)]).get() == ["127.0.0.1", "1", "lo"]

        asyncio.run(procs.logging_option(stream_to_client=True))
        last.run.call_one(print, "from afar").get()
        hosts.shutdown().get()
        assert not any(map(is_running, procs.pids.get()))
        assert "was shut down" in hosts.lost.get()

    workers = [start_worker(), start_worker()]
    addresses, pids = [each.address for each in workers], [each.pid for each in workers]
    result = run_program(program, tmp_path, addresses=addresses, agents_parents=pids)
    assert (result.stdout, result.stderr) == ("[far] [3] from afar\n", "")
    assert (tmp_path / "logs" / "far.3.log").read_text() == "from afar\n"
    assert [worker.wait(PATIENCE) for worker in workers] == [0, 0]


def test_a_killed_worker_fails_its_procs_and_what_comes_later(start_worker, tmp_path):
    def program(address, pid):
        faults = []
        danaus.actor.unhandled_fault_hook = faults.append
        hosts = attach_to_workers(workers=[address])
        procs = hosts.spawn_procs(name="first")
        actor = procs.spawn("actor", Worker)
        actor.pid.call_one().get()
        waiting = actor.run.call_one(lambda: threading.Event().wait())
        os.kill(pid, signal.SIGKILL)
        place = address.removeprefix("tcp://")
        assert place in hosts.lost.get()
        assert isinstance(waiting.exception(), SupervisionError)
        procs.kill().get()
        wait_for_exit(procs.pids.get())
        later = hosts.spawn_procs({"gpus": 2}, name="later")
        assert later.pids.get() == [0, 0]
        wait_until(lambda: len(faults) == 3)
        assert all(place in fault.cause for fault in faults), faults
        near = this_host().spawn_procs().spawn("near", Worker)
        assert place in near.run.call_one(lambda: hosts.lost.get()).get()
        hosts.shutdown().get()

    worker = start_worker()
    run_program(program, tmp_path, address=worker.address, pid=worker.pid)


def test_a_worker_outlives_its_agent(start_worker, tmp_path):
    def program(address):
        faults = []
        danaus.actor.unhandled_fault_hook = faults.append
        hosts = attach_to_workers(workers=[address])
        actor = hosts.spawn_procs().spawn("actor", Worker)
        os.kill(actor.run.call_one(lambda: this_host().agent_pid).get(), signal.SIGKILL)
        assert "was lost with its host agent" in wait_until(lambda: faults)[0].cause
        assert hosts.spawn_procs().initialized.get()

    run_program(program, tmp_path, address=start_worker().address)


def test_a_script_can_be_a_worker_and_its_own_client(tmp_path):
    def program():
        bound = socket.create_server(("127.0.0.1", 0))
        dialed = f"tcp://localhost:{bound.getsockname()[1]}"
        address = f"worker@{dialed}@tcp://127.0.0.1:fd{bound.detach()}"
        served = danaus.actor.start_worker_loop_forever(address=address)
        hosts = attach_to_workers(workers=[address])
        assert hosts.spawn_procs().spawn("actor", Worker).rank.call_one().get() == 0
        hosts.shutdown().get()
        served.get()
        assert "was shut down" in str(attach_to_workers(workers=[dialed]).initialized.exception())

    run_program(program, tmp_path)


def test_a_silent_worker_is_lost_and_can_be_attached_again(start_worker, tmp_path):
    def program(address, pid):
        faults = []
        danaus.actor.unhandled_fault_hook = faults.append

        def is_frozen():
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"

        # On a loaded machine, a host may be taken for silent before it is frozen.
        for doublings in range(10):
            danaus.configure(mesh_orphan_timeout=f"{400 << doublings}ms")
            hosts = attach_to_workers(workers=[address])
            procs = hosts.spawn_procs()
            if not procs.initialized.exception():
                break
        os.kill(pid, signal.SIGSTOP)
        wait_until(is_frozen)
        assert address in hosts.lost.get()
        assert address.removeprefix("tcp://") in wait_until(lambda: faults)[0].cause
        procs.stop().get()
        os.kill(pid, signal.SIGCONT)
        danaus.configure(mesh_orphan_timeout=f"{PATIENCE}s")
        again = attach_to_workers(workers=[address])
        assert again.spawn_procs().spawn("actor", Worker).rank.call_one().get() == 0
        wait_for_exit(filter(None, procs.pids.get()))

    worker = start_worker()
    run_program(program, tmp_path, address=worker.address, pid=worker.pid)


def test_a_worker_serves_programs_side_by_side_and_keeps_nothing_of_them(start_worker, tmp_path):
    def program(address, value):
        def escape():
            return subprocess.Popen(["sleep", "1000"], start_new_session=True).pid

        hosts = attach_to_workers(workers=[address])
        actor = hosts.spawn_procs(preload=["edited"]).spawn("actor", Worker)
        assert actor.run.call_one(lambda: sys.modules["edited"].VALUE).get() == value
        print(actor.pid.call_one().get(), actor.run.call_one(escape).get(), flush=True)
        threading.Event().wait()

    worker = start_worker()
    scripts, pids = [], []
    try:
        for value in ("old", "newer"):
            (tmp_path / "edited.py").write_text(f"VALUE = {value!r}")
            (tmp_path / "stdout").write_text("")
            scripts.append(start_program(program, tmp_path, address=worker.address, value=value))
            wait_until(lambda: (tmp_path / "stdout").read_text().endswith("\n"), "the pids")
            pids.append([*map(int, (tmp_path / "stdout").read_text().split())])
        scripts[0].kill()
        wait_for_exit(pids[0][:1])
        assert is_running(pids[1][0])
    finally:
        for script in scripts:
            script.kill()
            script.wait()
    wait_for_exit([*pids[0], *pids[1]])
    assert worker.poll() is None


def test_a_notice_to_every_process_reaches_clients_and_spares_procs(start_worker, tmp_path):
    def program(address, pid):
        def end_a_subprocess():
            child = subprocess.Popen(["sleep", "1000"])
            child.terminate()
            return child.wait()

        hosts = attach_to_workers(workers=[address])
        procs = hosts.spawn_procs()
        actor = procs.spawn("actor", Worker)
        everyone = actor.run.call_one(lambda: [os.getpid(), this_host().agent_pid]).get()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            for each in [*everyone, pid]:
                os.kill(each, number)
        assert f"{address} was preempted by SIG" in hosts.preempted.get()
        assert actor.run.call_one(lambda: this_host().preempted.get()).get()
        assert actor.run.call_one(end_a_subprocess).get() == -signal.SIGTERM
        procs.stop().get()
        assert "was preempted" in hosts.lost.get()

    worker = start_worker("--grace", "1h")
    run_program(program, tmp_path, address=worker.address, pid=worker.pid)
    assert worker.wait(PATIENCE) == 0


def test_procs_that_outstay_the_grace_die_of_the_preemption(start_worker, tmp_path):
    def program(address, pid):
        faults = []
        danaus.actor.unhandled_fault_hook = faults.append
        procs = attach_to_workers(workers=[address]).spawn_procs()
        procs.initialized.get()
        os.kill(pid, signal.SIGTERM)
        print(wait_until(lambda: faults)[0].cause)

    worker = start_worker("--grace", "100ms")
    cause = run_program(program, tmp_path, address=worker.address, pid=worker.pid).stdout
    assert f"{worker.address} was preempted by SIGTERM, and its grace of 0.1 s ran out" in cause
    assert worker.wait(PATIENCE) == 0


def test_a_client_needs_the_key_or_mutual_trust_and_the_same_version(start_worker, tmp_path):
    def program(guarded, trusting):
        def attached(address, **trust):
            return attach_to_workers(workers=[address], **trust)

        error = attached(guarded).initialized.exception()
        assert isinstance(error, AuthenticationError) and guarded in str(error), error
        actor = attached(guarded, key_file="other").spawn_procs().spawn("actor", Worker)
        assert actor.run.call_one(os.getenv, "DANAUS_KEY_FILE").get() == os.path.abspath("other")
        procs = attached(trusting, ca="trust_all_connections").spawn_procs()
        assert procs.initialized.get()

        sys.modules["danaus.actor._dialers"].VERSION = 999
        error = attached(guarded, key_file="other").initialized.exception()
        assert isinstance(error, ProtocolError) and "(protocol 999)" in str(error), error

    guarded = start_worker("--key-file", tmp_path / "other")
    trusting = start_worker("--trust-all-connections")
    result = run_program(program, tmp_path, guarded=guarded.address, trusting=trusting.address)
    assert "anyone who can reach" in result.stderr
    assert "danaus: warning: with trust_all_connections" in trusting.stderr.readline()


def test_a_late_worker_is_awaited_and_a_missing_one_named(start_worker, closed_port, tmp_path):
    def program(address):
        with danaus.configured(mesh_attach_config_timeout="100ms"):
            missing = attach_to_workers(workers=[address])
        error = missing.initialized.exception()
        assert isinstance(error, PeerError) and str(error) == missing.lost.get()
        assert address in str(error) and "0.1 s" in str(error), error

        danaus.configure(mesh_attach_config_timeout=f"{PATIENCE}s")
        hosts = attach_to_workers(workers=[address])
        hosts.spawn_procs().kill().get()
        call = hosts.spawn_procs().spawn("actor", Worker).rank.call_one()
        Gate("asked").open()
        assert call.get() == 0

    fd = closed_port.fileno()
    address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
    script = start_program(program, tmp_path, address=address)
    wait_until(lambda: (tmp_path / "asked").exists() or script.poll() is not None)
    assert start_worker(listen=f"tcp://127.0.0.1:fd{fd}", pass_fds=[fd]).address == address
    finish_program(script, tmp_path)


def test_attachments_that_are_dropped_leave_nothing(start_worker, tmp_path):
    def program(address, pid):
        import gc

        def threads():
            gc.collect()
            return len(os.listdir("/proc/self/task")), len(os.listdir(f"/proc/{pid}/task"))

        enable_transport("tcp://127.0.0.1:0")
        kept = attach_to_workers(workers=[address]).spawn_procs().spawn("actor", Worker)
        kept.rank.call_one().get()
        before = threads()
        for _ in range(10):
            assert attach_to_workers(workers=[address]).initialized.get()
        wait_until(lambda: all(map(int.__le__, threads(), before)))
        assert kept.rank.call_one().get() == 0

    worker = start_worker()
    run_program(program, tmp_path, address=worker.address, pid=worker.pid)


def test_rounds_on_a_worker_leave_nothing_behind_at_either_end(start_worker, tmp_path):
    def program(address, pid):
        import gc

        import psutil

        def one_round():
            hosts = attach_to_workers(workers=[address])
            actor = hosts.spawn_procs().spawn("actor", Worker)
            assert actor.run.call_one(len, bytes(1 << 19)).get() == 1 << 19
            hosts.stop().get()

        def counts():
            ends = psutil.Process(), psutil.Process(pid)
            return [count for end in ends for count in (end.num_fds(), end.num_threads())]

        # A long program's collector may not come round for hours.
        gc.disable()
        kept = attach_to_workers(workers=[address]).spawn_procs().spawn("kept", Worker)
        kept.rank.call_one().get()
        before = counts()
        for _ in range(12):
            one_round()
        wait_until(lambda: all(new <= old + 4 for old, new in zip(before, counts(), strict=True)))

    worker = start_worker()
    run_program(program, tmp_path, address=worker.address, pid=worker.pid)


def test_attach_reaches_one_worker_through_another(start_worker, closed_port, tmp_path):
    def program(first, second, missing):
        attach(first.replace("127.0.0.1", "localhost"))
        hosts = attach_to_workers(workers=[first, second])
        actors = hosts.spawn_procs().spawn("actors", Worker)
        assert actors.run.call(lambda x: x, bytes(1 << 20)).get().values() == [bytes(1 << 20)] * 2
        near, far = actors.slice(hosts=0), actors.slice(hosts=1)
        assert near.run.call_one(lambda: far.pid.call_one().get()).get() == far.pid.call_one().get()
        with danaus.configured(mesh_attach_config_timeout="100ms"):
            error = attach_to_workers(workers=[missing]).initialized.exception()
        assert f"{missing} cannot be reached: by way of" in str(error), error

    first, second = start_worker(), start_worker()
    missing = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
    addresses = {"first": first.address, "second": second.address, "missing": missing}
    run_program(program, tmp_path, **addresses)


def test_ps_and_the_debugger_reach_procs_on_a_worker(start_worker, tmp_path):
    def program(address, danaus_command):
        import re

        class Patient(Actor):
            @endpoint
            def examine(self):
                secret = 6 * 7
                breakpoint()
                return secret

            @endpoint
            def hold_the_gil(self):
                library = ctypes.PyDLL(None)
                library.close(library.creat(b"holding", 0o600))
                while True:
                    library.pause()

        def run(*arguments, typed=""):
            command = [*danaus_command, *map(str, arguments)]
            return subprocess.run(command, input=typed, capture_output=True, text=True).stdout

        procs = attach_to_workers(workers=[address]).spawn_procs({"gpus": 2}, name="ward")
        patients = procs.spawn("patients", Patient)
        patients.slice(gpus=1).hold_the_gil.broadcast()
        examined = patients.slice(gpus=0).examine.call_one()
        port = wait_until(lambda: re.search(r"--port (\d+)`", Path("stderr").read_text()))[1]
        wait_until(Path("holding").exists)
        print(run("ps", os.getpid(), "--stacks", "--timeout", PATIENCE))
        run("debug", "--port", port, typed="attach patients 0\nsecret += 1\ncontinue\nquit\n")
        assert examined.get() == 43
        print(procs.pids.get()[1])
        procs.kill().get()

    output = run_program(
        program, tmp_path, address=start_worker().address, danaus_command=DANAUS
    ).stdout
    pid, host = output.split()[-1], socket.gethostname()
    rows = [line.split()[1:] for line in output.splitlines()]
    assert ["patients[1]", f"{pid}@{host}", "running", "hold_the_gil", "0"] in rows
    assert "in hold_the_gil" in output.partition(f"Stacks of ward[1] (pid {pid} on {host})")[2]


def test_a_name_that_means_loopback_gets_a_warning(start_worker):
    # This short form stands in for a name, and needs no resolver.
    worker = start_worker(listen="tcp://127.1:0")
    assert "127.1 means loopback on this machine" in worker.stderr.readline()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "10.0.0.1"], "is not a worker's address"),
        (["--listen", "tcp://127.0.0.1:65536"], "is not a worker's address"),
        (["--listen", "tcp://*:1"], "write 0.0.0.0"),
        (["--listen", "tcp://127.0.0.1:PORT"], "cannot listen at tcp://127.0.0.1:"),
        (["--grace", "soon"], "--grace: 'soon' is not a duration"),
        (["--key-file", "k", "--trust-all-connections"], "not both"),
    ],
)
def test_a_worker_that_cannot_start_says_why(start_worker, closed_port, flags, message):
    closed_port.listen()
    worker = start_worker(*(f.replace("PORT", str(closed_port.getsockname()[1])) for f in flags))
    assert worker.wait(PATIENCE) == 2
    (line,) = worker.stderr.readlines()
    assert message in line
