"""Serving never waits for the master, and a frozen host is not taken for a hang."""

import logging
import os
import signal
import socket
import time

from rollcluster.runner import outbox
from rollcluster.runner.outbox import BufferedChannel
from rollcluster.wire import messages as wire
from rollcluster.wire.channel import Channel
from rollcluster.wire.template import from_worker
from tests.support.site import until


def line(text):
    return wire.Logged(0, logging.INFO, "test", text)


def channels():
    ours, theirs = socket.socketpair()
    return BufferedChannel(ours, wire.to_worker), Channel(theirs, from_worker)


def test_a_silent_master_costs_only_log_lines_and_is_told_how_many(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BUFFERED", 100_000)
    worker, master = channels()
    for number in range(5000):
        worker.send(line(f"{number:200}"))
    worker.send(wire.Offer([wire.IdleConnection(2, 1.0)]), [2])
    worker.send(wire.Withdrawn())
    kept = []
    while isinstance((delivery := master.receive(10))[0], wire.Logged):
        kept.append(int(delivery[0].text))
    assert kept == list(range(len(kept)))
    assert delivery[0] == wire.Offer([wire.IdleConnection(2, 1.0)])
    os.close(*delivery[1])
    assert master.receive(10)[0] == wire.Withdrawn()
    assert f"dropped {5000 - len(kept)} log lines" in master.receive(10)[0].text


def test_a_master_that_reads_gets_every_line(monkeypatch, background):
    monkeypatch.setattr(outbox, "MAX_BUFFERED", 10_000)
    monkeypatch.setattr(outbox, "_PATIENCE", 30)
    worker, master = channels()
    texts = [str(number) * (number % 100 * 20) for number in range(2000)]
    reading = background(lambda: [master.receive(10)[0].text for _ in texts])
    for text in texts:
        worker.send(line(text))
    assert reading.result() == texts


def test_requests_go_on_while_the_master_or_the_whole_host_is_frozen(site, background):
    cluster = site.run("wsgi", "--access-log", "--timeout=2", workers=1)
    (pid,) = cluster.pids()
    cluster.signal(signal.SIGSTOP)
    with cluster.connect() as connection:
        for _ in range(300):
            connection.get("/frozen" + "x" * 2000)
    running = background(cluster.eval, "note('in') or wait_for_note('go')")
    until(lambda: site.notes("in"))
    os.kill(pid, signal.SIGSTOP)
    time.sleep(2.5)  # the freeze is the thing under test
    os.kill(pid, signal.SIGCONT)
    cluster.signal(signal.SIGCONT)
    cluster.wait_for_log("GET /frozen", count=300)
    site.note("go")
    running.result()
    assert cluster.get()["pid"] == pid
    assert "hung" not in cluster.log
