"""The dashboard and the report, in Chromium."""

import pytest
from playwright.sync_api import expect
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from dashboards import Client, danaus, danaus_serving
from fake_runs import beginning, commit, eventful, trainer, write_run
from running import ENDLESS, QUICK, Run, gated, is_gone
from waiting import wait_until

HOSTILE = '</script><img src=x onerror="document.title=1">\x1b[2J\u202e&amp;'
AS_SHOWN = '</script><img src=x onerror="document.title=1">\ufffd[2J\ufffd&amp;'


def open_report(page, *directories):
    done = danaus("report", *directories)
    assert done.returncode == 0, done.stderr
    page.goto((directories[0] / "report.html").as_uri())
    return done


def figure(page, name):
    return page.locator(f"#figures div:has(dt:text-is('{name}')) dd")


def test_a_live_run_is_shown_and_can_be_struck(tmp_path, page, screenshot):
    out, flags = tmp_path / "run", ("--dashboard", "--tensorboard", *QUICK, *ENDLESS)
    with Run(out, *flags, env=gated(tmp_path)) as run:
        run.wait_for_commit([0, 1, 2, 3])
        client = Client(run.output)
        page.goto(client.url)
        expect(page.locator("#status")).to_have_text("live")
        expect(figure(page, "Replicas")).to_have_text("4 of 4")

        page.on("dialog", lambda question: question.accept())
        page.get_by_label("Kill replica 2").click()
        assert "SIGKILL" in run.wait_for("proc_failed", replica=2)["cause"]
        expect(page.locator("#failures .bar rect")).to_have_count(5)
        expect(page.get_by_role("img", name="Replica 2").locator(".mark")).to_have_count(1)

        (tmp_path / "raise-1-0-1").touch()
        page.get_by_role("button", name="replica 1, rank 0").click()
        expect(page.locator("dialog pre")).to_contain_text(["told to fail", "told to fail"])
        screenshot("failure")
        page.keyboard.press("Escape")
        run.wait_for("pace", replica=2)
        expect(page.locator("#tree")).to_contain_text(str(run.pid("trainer", replica=2)))
        screenshot("live")

        # With the others unable to come back, one holder is left, and it is spared.
        run.wait_for_commit([0, 1, 2, 3])
        (tmp_path / "hold").touch()
        for replica, incarnation in enumerate([1, 2, 2, 1]):
            assert client.ask(f"/api/kill/{replica}/{incarnation}", "POST")[0] == 202
        assert "alone holds the state" in run.wait_for("warning")["cause"]
        (tmp_path / "hold").unlink()
        run.wait_for_commit([0, 1, 2, 3])

        family = run.family()
        run.interrupt()
        run.finish(130)
    wait_until(lambda: all(map(is_gone, family)))
    expect(page.locator("#status")).to_contain_text("no answer")
    assert not run.of("rollback")
    assert all(url.startswith(f"http://127.0.0.1:{client.port}/") for url in page.requested)

    with danaus_serving("dashboard", out) as later:
        page.goto(later.url)
        expect(page.locator("#status")).to_have_text("over")
        expect(figure(page, "Step")).to_have_text(f"{run.summary['steps']:,}")
        expect(figure(page, "Failures")).to_have_text("5")
        expect(page.locator(".kill")).to_have_count(0)

    (file,) = (out / "tensorboard").iterdir()
    events = [event for event in EventFileLoader(str(file)).Load() if event.summary.value]
    steps = [event.step for event in events if event.summary.value[0].tag == "train/loss"]
    assert steps == [each["step"] for each in run.of("commit")]


@pytest.mark.parametrize("replicas", [4, 32])
def test_a_report_has_its_runs_on_the_same_axes(tmp_path, page, screenshot, replicas):
    faulty = write_run(tmp_path / "faulty", eventful(replicas, 405, 20))
    open_report(page, faulty, write_run(tmp_path / "clean", eventful(replicas, 380, 10**9)))
    for chart in ("loss", "rate", "goodput", "active"):
        expect(page.locator(f"#chart-{chart} .curve")).to_have_count(2)
    expect(page.locator("#lanes td.lane")).to_have_count(replicas)
    expect(page.locator("#lanes .lane .mark")).to_have_count(20)
    expect(figure(page, "Slowest replica")).to_contain_text("2, 1.29")
    page.locator("#chart-active svg").hover(position={"x": 60, "y": 60})
    expect(page.locator("#chart-active .readout .key")).to_have_text([str(replicas)] * 2)
    screenshot(f"report-{replicas}")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    page.get_by_role("button", name="Step").click()
    expect(page.locator("#chart-loss .tick.middle").last).to_have_text("400")
    page.get_by_role("button", name="clean").click()
    expect(page.locator("#lanes .lane .mark")).to_have_count(0)
    assert page.requested == [(faulty / "report.html").as_uri()]


@pytest.mark.parametrize("served", [False, True])
def test_text_from_a_run_stays_text(tmp_path, page, served):
    hostile = {"cause": HOSTILE, "traceback": HOSTILE, "host": HOSTILE}
    events = [*beginning(0, 1), commit(1, 1, [0]), trainer(2, "proc_failed", 0, 1, **hostile)]
    out = write_run(tmp_path / "<img src=x>\x1b[2J", events)
    (out / "logs").mkdir()
    (out / "logs" / "replica-0.1.procs.0.log").write_text(HOSTILE)
    with danaus_serving("dashboard", out) as client:
        if served:
            page.goto(client.url)
        else:
            assert "\x1b" not in open_report(page, out).stdout
        page.locator(".failure").click()
        expect(page.locator("dialog pre")).to_have_text([AS_SHOWN] * 2)
        expect(page.locator("#failures .cause")).to_have_text(AS_SHOWN)
        expect(page.locator("#names")).to_have_text("<img src=x>\ufffd[2J")
        expect(page.locator("img")).to_have_count(0)


def test_a_page_of_another_origin_reads_nothing(tmp_path, page):
    out = write_run(tmp_path / "run", eventful(2, 5, 10))
    read = """([url, token]) => fetch(url, { headers: { Authorization: `Bearer ${token}` } })
        .then((response) => response.status, () => "refused")"""
    with danaus_serving("dashboard", out) as ours, danaus_serving("dashboard", out) as other:
        arguments = [f"http://127.0.0.1:{ours.port}/api/run", ours.token]
        # A refusal has no policy of its own that would stop the request.
        page.goto(f"http://127.0.0.1:{other.port}/")
        assert page.evaluate(read, arguments) == "refused"
        page.goto(f"http://127.0.0.1:{ours.port}/")
        assert page.evaluate(read, arguments) == 200
