"""The dashboard in Chromium, on real clusters that are unwell in each way."""

import os
import re
import signal
from contextlib import ExitStack, suppress

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, dashboard
from tests.support.fleet import Fleet, wait_until_met
from tests.support.site import free_port, until
from tests.support.traffic import Traffic

ADMIN = "--admin=127.0.0.1:0"
MARKUP = "<img src=x onerror=\"document.title='markup ran'\">"
CLOCK = r"\d\d:\d\d:\d\d"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


def expect_verdict(page, tones, *patterns):
    """The banner's colour and words, and that the tab's title agrees about being well."""
    for pattern in patterns:
        expect(page.locator("#verdict")).to_contain_text(re.compile(pattern))
    expect(page.locator("#verdict")).to_have_class(re.compile(f"^({tones})$"))
    assert page.title().endswith(": serving") == (tones == "good")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_sound_site_then_one_whose_requests_all_fail(site, browser):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    site.write("REVISION", MARKUP)
    site.deploy(1, "def status(path): return 500 if noted('fail') else 200")
    cluster = site.run("wsgi", ADMIN, "--name=shop", workers=1)
    with dashboard(browser, cluster) as page:
        for _ in range(3):
            site.cli("send", "jobs.fail")
        expect(page.locator("#services")).to_contain_text("3 calls, 3 faults")
        expect(page.locator("#services")).to_contain_text("stretch=2!")
        expect(page.locator("#rate")).to_contain_text("0 in all")
        expect(page.locator("#failures")).to_contain_text("0 in all")
        expect(page.locator("#release")).to_contain_text(MARKUP)
        expect_verdict(page, "good", "Serving")

        (pid,) = map(str, cluster.pids())
        page.get_by_role("cell", name=pid).dblclick()
        with Traffic(cluster.port, busy=0):
            expect(page.locator("#latency")).to_contain_text(re.compile(r"p99 [\d.]+ m?s"))
            for chart in "#rate-chart", "#latency-chart":
                expect(page.locator(f"{chart} .time").first).to_have_text(re.compile(CLOCK))
                expect(page.locator(f"{chart} .level").last).to_have_text(re.compile("[1-9]"))
                expect(page.locator(f"{chart} .busy path")).to_have_attribute("d", re.compile("M"))
            expect(page.locator("#rate-chart .bad .area")).to_have_attribute("d", "")

            site.note("fail")
            expect_verdict(page, "bad", "5xx")
            expect(page.locator("#failures")).to_contain_text(re.compile(rf"\d%since {CLOCK}"))
            expect(page.locator("#rate-chart .bad .area")).to_be_visible()
        assert page.evaluate("getSelection().toString().trim()") == pid
        assert page.locator("img").count() == 0


def test_crashes_then_workers_that_cannot_come_back(site, browser):
    site.write("rollcluster.toml", "[services.jobs]\nmodule = 'jobs'\nworkers = 1")
    code = f"""
        def in_factory():
            if noted("raise"):
                raise ValueError({MARKUP!r})
            if noted("hang"):
                wait_for_note("go")
        rollcluster.on_worker_start(lambda: noted("no jobs") and 1 / 0)
    """
    site.deploy(1, code)
    cluster = site.run("wsgi", ADMIN, workers=1)
    with dashboard(browser, cluster) as page:
        expect_verdict(page, "good")

        # It is back at once, as when a worker dies every few seconds.
        (old,) = cluster.pids()
        with suppress(ConnectionError):
            cluster.eval("__import__('ctypes').string_at(0)")
        until(lambda: cluster.pids() not in ([], [old]))
        expect(page.locator("#incidents")).to_contain_text(re.compile("SIGSEGV.*in web 0"))
        page.locator("#incidents summary").click()
        expect(page.locator("#incidents pre")).to_contain_text("string_at")
        expect(page.locator("#verdict")).to_contain_text(re.compile("crashed, .*SIGSEGV"))
        until(lambda: cluster.workers()[0]["uptime"] > 2)  # or the two would be one event
        os.kill(cluster.pids()[0], signal.SIGKILL)
        expect_verdict(page, "warn", "2 workers crashed, since")

        site.note("no jobs")
        os.kill(cluster.pids("service:jobs")[0], signal.SIGKILL)
        expect_verdict(page, "warn", "jobs.*ZeroDivisionError")
        expect(page.locator("#services .state")).to_have_text("down")
        expect(page.locator("#strength")).to_contain_text("1 of 2")
        cluster.control.post("/services/jobs/stop")
        (site.base / "notes/no jobs").unlink()

        site.note("hang")
        os.kill(cluster.pids()[0], signal.SIGKILL)
        expect_verdict(page, "bad", "Down")
        expect(page.locator("#workers .state")).to_have_text("booting")

        site.note("raise")
        os.kill(cluster.pids(state="booting")[0], signal.SIGKILL)
        expect_verdict(page, "bad", "Down", re.escape(MARKUP))
        assert page.locator("img").count() == 0


def test_a_worker_that_is_held_by_a_request_or_frozen(site, browser, background):
    cluster = site.run("wsgi", ADMIN, workers=1)
    with dashboard(browser, cluster) as page:
        held = background(cluster.eval, "note('held') or wait_for_note('go')")
        until(lambda: site.notes("held"))
        waiting = background(cluster.get, "/?password=hunter2")
        expect(page.locator("#running")).to_contain_text("POST /eval")
        expect(page.locator("#load")).to_contain_text("1 of 11 waiting")
        expect_verdict(page, "warn|bad")
        assert "hunter2" not in page.content()
        site.note("go")
        held.result(), waiting.result()

        os.kill(cluster.pids()[0], signal.SIGSTOP)
        expect(page.locator("#workers .state")).to_contain_text("silent")
        expect_verdict(page, "bad", "Down")
        os.kill(cluster.pids(state=None)[0], signal.SIGCONT)


def test_old_figures_never_pass_for_live(site, browser):
    admin = f"--admin=127.0.0.1:{free_port()}"
    cluster = site.run("asgi", admin, workers=1)
    with dashboard(browser, cluster) as page:

        def expect_old(*patterns):
            expect_verdict(page, "bad", f"are old. They are from {CLOCK}", *patterns)
            expect(page.locator("#figures")).to_have_css("filter", "grayscale(1)")
            expect(button(page, "Reload")).to_be_disabled()

        expect_verdict(page, "good")
        cluster.signal(signal.SIGSTOP)
        expect_old(f"No answer since {CLOCK}")
        cluster.signal(signal.SIGCONT)
        expect_verdict(page, "good")
        expect(page.locator("#figures")).to_have_css("filter", "none")

        for status in 502, 200:  # a proxy's error page, and its login page
            answer = {"status": status, "content_type": "text/html", "body": "<h1>nginx</h1>"}
            page.route("**/status*", lambda route, _, answer=answer: route.fulfill(**answer))
            expect_old(f"Something other than the master answered, with HTTP {status}")
            page.unroute_all(behavior="wait")

        cluster.stop()
        expect_old("The cluster may have stopped")
        with page.expect_response(lambda response: response.status == 401) as refusal:
            site.run("asgi", admin, workers=1, wait=False)
        assert "www-authenticate" not in refusal.value.headers  # which would bring a prompt
        expect_old("Logged out", "rollcluster token")


def test_the_buttons_say_what_came_of_them(site, browser):
    site.write("REVISION", "one")
    cluster = site.run("asgi", ADMIN, "--keep-previous=600")

    def deploy(revision, code=""):
        site.write("REVISION", revision)
        site.deploy(revision, code)

    def kinds():
        return [rollout["kind"] for rollout in cluster.status()["rollouts"][1:]]

    with dashboard(browser, cluster) as page:
        outcome = page.locator("#outcome")
        expect(page.locator("#release")).to_contain_text("No rollback")
        expect(button(page, "Roll back")).to_be_disabled()

        deploy("slow", "def in_factory(): worker.id and wait_for_note('never')")
        button(page, "Reload").click()
        expect(outcome).to_contain_text("web 0 runs generation 2")
        expect(outcome.locator("progress")).to_have_attribute("value", "1")
        expect_verdict(page, "busy", "rollout")
        button(page, "Reset").click()
        expect(outcome).to_contain_text("abandoned by a reset")

        deploy("broken", f"raise ValueError({MARKUP!r})")
        button(page, "Reload").dblclick()
        expect(outcome).to_contain_text(re.compile(f"failed.*{re.escape(MARKUP)}"))
        expect(outcome).to_be_in_viewport()
        expect(page.locator("#release")).to_contain_text(re.compile("On diskbroken.*refused"))
        assert kinds() == ["reload"] * 2
        assert page.locator("img").count() == 0

        def lose_the_answer(route):
            cluster.control.post("/reload?" + route.request.url.partition("?")[2])
            route.abort()

        deploy("two")
        page.route("**/reload?*", lose_the_answer, times=1)
        button(page, "Reload").click()
        expect(outcome).to_contain_text("may or may not have begun")
        button(page, "Ask again").click()
        expect(outcome).to_have_text(re.compile("^Reload, generation 4complete"))
        assert kinds() == ["reload"] * 3
        assert cluster.get()["version"] == "two"

        button(page, "Roll back").click()
        expect(page.get_by_role("dialog")).to_contain_text("Roll back to one in")
        button(page, "Cancel").click()
        button(page, "Roll back").click()
        button(page, "Yes, roll back").click()
        expect(outcome).to_have_text(re.compile("^Rollback, generation 5completeone"))
        assert kinds() == ["reload"] * 3 + ["rollback"]
        assert cluster.get()["version"] == 1

        page.route(
            "**/reload?*", lambda route: route.fulfill(status=503, json={"error": "not now"})
        )
        button(page, "Reload").click()
        expect(outcome).to_have_text(re.compile(f"^The reload was refused at {CLOCK}: not now"))


def test_someone_who_comes_late_learns_what_failed_and_goes_back(site, browser, background):
    def deploy(tag, code=""):
        site.deploy(tag, code, into=tag)
        site.write(f"{tag}/REVISION", tag)
        site.execute("ln", "-sfn", tag, "current")

    deploy("good")
    flags = ADMIN, "--chdir=current", "--threads=10", "--timeout=1", "--token=chosen-by-hand"
    cluster = site.run("wsgi", *flags, workers=1)
    deploy(
        "bad",
        """
        def status(path):
            if path == "/report": wait_for_note("go")
            return 500 if path == "/checkout" else 200
        """,
    )
    cluster.reload()
    for _ in range(5):
        cluster.request("/checkout?card=secret")
    hung = background(cluster.request, "/report")
    with ExitStack() as streams:
        for _ in range(7):
            connection = streams.enter_context(cluster.connect())
            connection.request("GET", "/stream")
        phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
        page = streams.enter_context(dashboard(browser, cluster, **phone))
        expect(page.locator("#streams tbody tr")).to_have_count(6)
        expect(page.locator("#running tbody tr")).to_have_text([re.compile("^GET /report")])
        expect(page.locator("#incidents")).to_contain_text("timed out")
    site.note("go")
    hung.result()
    cluster.reload()
    deploy("worse")
    cluster.reload()
    assert cluster.try_restart()["state"] == "complete"
    refused = site.cli("rollback", "--to=best", cwd="current")
    assert "there are bad, good" in refused.stderr

    with dashboard(browser, cluster, **phone) as page:
        incidents = page.locator("#incidents article")
        errors, timeouts = (incidents.filter(has_text=kind) for kind in ("Errors", "Timeouts"))
        expect(errors).to_contain_text(re.compile(f"5 of .*{CLOCK}.*on bad.*5 . GET /checkout"))
        expect(timeouts).to_contain_text(re.compile(f"GET /report last at {CLOCK}, in web 0"))
        assert "secret" not in page.content()
        assert button(page, "Roll back").bounding_box()["height"] >= 44
        button(page, "Roll back").press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text(re.compile("to bad.*\n.*had .*errors"))
        page.get_by_label("Return to").select_option("good")
        expect(page.get_by_role("dialog")).to_contain_text("Roll back to good")
        button(page, "Yes, roll back").press("Enter")
        expect(page.locator("#outcome")).to_contain_text("completegood")
        expect(button(page, "Roll back")).to_be_focused()
        with Traffic(cluster.port, busy=0, path="/checkout") as traffic:
            expect_verdict(page, "good", "Serving now, after 2 incidents", "was rolled back")
        assert traffic.versions() == {"good"}
        expect(errors).to_contain_text(re.compile(f"ended.*{CLOCK}.*on bad"))
        expect(page.locator("#release")).to_contain_text(re.compile("Earlierbad had .*errors"))

        button(page, "Reset").click()
        expect(page.locator("#outcome")).to_contain_text("was reset")
        admin = "--admin=" + cluster.status()["admin"].removeprefix("http://")
        cluster.stop()
        site.run("wsgi", *flags[1:], admin, workers=1)
        expect(page.locator("#outcome")).to_be_empty()


def test_trouble_on_another_host(site, browser):
    fleet = Fleet(site)
    here = fleet.host("a", ADMIN)
    there = fleet.host("b", code="def in_factory(): assert not noted('fail')")
    wait_until_met(here, there)
    with dashboard(browser, here) as page:
        expect(page.locator("#hosts .state")).to_have_text(["serving", "serving"])
        expect_verdict(page, "good")

        site.note("fail")
        page.get_by_label("All hosts").check()
        button(page, "Reload").click()
        expect(page.locator("#outcome")).to_contain_text("Reload of all hostsfailed")
        expect(page.locator("#outcome")).to_contain_text(re.compile("b: failed: .*AssertionError"))

        button(page, "Reset").click()
        expect(page.locator("#outcome")).to_contain_text("All hosts were reset")
        there.wait_for_log("reset requested")

        os.kill(there.pids()[0], signal.SIGKILL)
        expect_verdict(page, "warn", r"b \(shop\) is down: .*AssertionError")
        assert re.search(r"b +shop +down", site.cli("status", cwd="a").stdout)
        expect(page.locator("#incidents")).to_contain_text("Crashes on b")

        there.signal(signal.SIGKILL)
        expect_verdict(page, "warn", rf"b \(shop\) has been silent since {CLOCK}")
        expect(page.locator("#hosts")).to_contain_text("lost at")
        button(page, "Reload").click()
        expect(page.locator("#outcome")).to_contain_text(re.compile("partial.*b: skipped"))
        assert "was not reset" in site.cli("reset", "--all", cwd="a").stderr

        fleet.kill_hub(0)
        expect_verdict(page, "warn", "shared writes fail")
        expect(page.locator("#hosts")).to_contain_text("NATS is out of reach")
        expect(page.locator("#hosts .state")).to_have_text(["degraded", "unknown"])
