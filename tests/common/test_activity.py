import os

from rollcluster.common import activity
from rollcluster.common.activity import (
    MAX_FAILURES,
    Activity,
    ActivityWriter,
    read_activity,
    read_timings,
)
from rollcluster.common.descriptors import memory_file


def test_the_master_sees_running_requests_at_once_and_timings_once_published():
    fd = memory_file("test")
    assert read_activity(fd) == Activity()
    writer = ActivityWriter(fd)
    writer.begin(b"GET", b"/a\x1b\xff?secret", 3.0)
    for seconds in 0.0005, 0.001, 0.002, 100:
        writer.end(writer.begin(b"GET", b"/done", 1.0), seconds)
    writer.begin(b"POST", b"/" + b"x" * 9000, 2.0)
    writer.record_wait(0.004)
    writer.set_queue(threads=4, queued=7)
    seen = read_activity(fd)
    assert seen.running == (("POST", "/" + "x" * 229, 2.0, False), ("GET", "/a%1B%FF", 3.0, False))
    assert (seen.busy_threads, seen.queued, sum(seen.latency.counts)) == (2, 7, 0)
    writer.publish()
    latency, queue_wait = read_timings(fd)
    assert (latency.counts[:2], latency.counts[-1], round(latency.seconds)) == ((2, 1), 1, 100)
    assert (queue_wait.counts[2], writer.requests) == (1, 4)
    os.close(fd)


def test_more_requests_than_slots_are_counted_and_leave_nothing_behind():
    writer = ActivityWriter()
    slots = [writer.begin(b"GET", b"/", 1.0) for _ in range(activity.MAX_SHOWN + 10)]
    assert len(writer.running()) == activity.MAX_SHOWN
    for slot in slots:
        writer.end(slot, 0.1)
    assert (writer.running(), writer.requests) == ((), len(slots))


def test_failures_are_grouped_and_bounded_and_a_timeout_always_fits():
    writer = ActivityWriter()
    for number in [0, *range(MAX_FAILURES + 5)]:
        writer.count_error(b"GET", b"/%d?secret" % number)
    writer.count_timeout(b"POST", b"/hang")
    failures = writer.take_failures()
    assert failures[0] == ("GET", "/0", False, 2)
    assert failures[MAX_FAILURES:] == (("", "", False, 5), ("POST", "/hang", True, 1))
    assert writer.take_failures() == ()
