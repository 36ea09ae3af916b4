import asyncio
import logging
import re
import sys
from pathlib import Path

import pytest

import danaus.actor
from contract.helpers import Worker
from contract.marks import danaus_only
from contract.programs import run_program
from danaus.actor import this_host
from danaus.config import configure
from waiting import wait_until


def test_by_default_procs_print_straight_to_the_terminal_line_by_line(tmp_path):
    def program():
        worker = this_host().spawn_procs().spawn("worker", Worker)
        worker.run.call_one(lambda: [print("out"), print("err", file=sys.stderr)]).get()
        wait_until(lambda: Path("stdout").read_text() and "err\n" in Path("stderr").read_text())

    assert run_program(program, tmp_path).stdout == "out\n"


def test_streaming_without_forwarding_only_warns(tmp_path):
    def program():
        procs = this_host().spawn_procs()
        asyncio.run(procs.logging_option(stream_to_client=True))
        procs.spawn("worker", Worker).run.call_one(print, "plain").get()
        procs.stop().get()

    result = run_program(program, tmp_path)
    assert result.stdout == "plain\n"
    assert "enable_log_forwarding" in result.stderr.lower()


def test_streamed_lines_keep_their_stream_and_name_their_rank(tmp_path):
    def program():
        def speak():
            print("printed")
            print("complained", file=sys.stderr)
            logging.getLogger("app").info("below the level")
            logging.getLogger("app").error("above the level")

        configure(enable_log_forwarding=True)
        procs = this_host().spawn_procs({"gpus": 2})
        asyncio.run(procs.logging_option(stream_to_client=True, level=logging.ERROR))
        procs.spawn("worker", Worker).run.call(speak).get()
        procs.stop().get()

    result = run_program(program, tmp_path)
    for rank in range(2):
        assert re.search(rf"(?m)^\[.+\] \[{rank}\] printed$", result.stdout)
        assert re.search(rf"(?m)^\[.+\] \[{rank}\] complained$", result.stderr)
    assert "complained" not in result.stdout
    assert "above the level" in result.stderr
    assert "below the level" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "flush",
    ["stop", *(pytest.param(at, marks=danaus_only("may lose lines")) for at in ("window", "exit"))],
)
def test_similar_lines_merge_until_the_window_is_flushed(tmp_path, flush):
    def program(flush):
        def wait_for_output(text):
            wait_until(lambda: text in Path("stdout").read_text())

        configure(enable_log_forwarding=True)
        procs, unmerged = (this_host().spawn_procs({"gpus": size}) for size in (2, 1))
        asyncio.run(unmerged.logging_option(stream_to_client=True))
        asyncio.run(procs.logging_option(stream_to_client=True, aggregate_window_sec=3600))
        worker = procs.spawn("worker", Worker)
        worker.run.call(lambda: [print(f"finished training step {n}") for n in range(5)]).get()
        if flush == "window":
            asyncio.run(procs.logging_option(stream_to_client=True))
        elif flush == "stop":
            procs.stop().get()
        else:
            # An exit waits only briefly for lines on their way, so follow them with another.
            unmerged.spawn("worker", Worker).run.call(print, "a later line").get()
        wait_for_output("a later line" if flush == "exit" else "similar")

    stdout = re.sub(r"\x1b\[\d+m", "", run_program(program, tmp_path, flush=flush).stdout)
    assert re.search(r"\[10 similar log lines\].*finished training step", stdout), stdout


@pytest.mark.parametrize("level", [-1, 256])
def test_a_level_fits_in_a_byte(procs, level):
    with pytest.raises(ValueError):
        asyncio.run(procs.logging_option(level=level))


def test_a_window_needs_streaming(tmp_path):
    def program():
        configure(enable_log_forwarding=True)
        try:
            asyncio.run(this_host().spawn_procs().logging_option(aggregate_window_sec=1))
        except RuntimeError:
            print("refused")

    assert run_program(program, tmp_path).stdout == "refused\n"


def test_log_messages_name_their_actor_unless_that_is_turned_off(tmp_path):
    def program():
        def log(text):
            logging.basicConfig(stream=sys.stdout, format="%(message)s")
            logging.getLogger().warning(text)

        log("before")
        worker = this_host().spawn_procs().spawn("worker", Worker)
        worker.run.call_one(log, "in the actor").get()
        log("in the client")
        log("")
        danaus.actor.config.prefix_python_logs_with_actor = False
        log("bare")

    result = run_program(program, tmp_path)
    assert "[actor=<root>.<contract.helpers.Worker worker>] in the actor" in result.stdout
    assert result.stdout.endswith("[actor=<root>] in the client\n\nbare\n")
