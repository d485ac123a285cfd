"""The dispatcher alone, with simulated workers on a fake clock."""

import heapq
import itertools
import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rollcluster.tasks.server.dispatch import Dispatcher, Executor, Job
from rollcluster.tasks.server.estimates import Index
from rollcluster.wire.tasks import BUDGET, Part, Spec, Submit

PIECE = 0.02  # seconds, at speed 1


class Simulation:
    def __init__(self, speeds, enforced=False):
        self.dispatcher = Dispatcher()
        self.now = 100.0
        self.done_by = Counter()
        self._endings, self._order = [], itertools.count()
        for number, speed in enumerate(speeds):
            self.add_worker(number, speed, enforced)

    def add_worker(self, number, speed, enforced=False):
        def start(run):
            count = min(len(run.span), math.floor(BUDGET * speed / PIECE) + 1)
            heapq.heappush(
                self._endings, (self.now + count * PIECE / speed, next(self._order), run, count)
            )

        index = Index(speed if enforced else None, enforced)
        executor = Executor(
            str(number), index, {"t": Spec(retry=True)}, start, number=number, is_open=True
        )
        self.dispatcher.add(executor)

    def submit(self, count):
        answers = []
        self.dispatcher.submit(Job(Submit(1, "s.t", None, 0, count, math.inf), answers.append))
        return answers

    def step(self):
        held_back = self.dispatcher.pump(self.now)
        if not self._endings:
            assert not held_back
            return False
        self.now, _, run, count = heapq.heappop(self._endings)
        if run in run.executor.batches:
            done = run.span[:count]
            self.done_by[run.executor.number] += count
            self.dispatcher.finish(
                run, [Part(0, done.start, done.stop, list(done))], self.now - run.began
            )
        return True

    def run(self):
        began = self.now
        while self.step():
            pass
        return self.now - began


@given(
    st.lists(st.sampled_from([0.1, 1, 2, 7]), min_size=1, max_size=5),
    st.booleans(),
    st.lists(
        st.tuples(
            st.sampled_from(["submit", "step", "step", "replace", "kill"]), st.integers(1, 60)
        )
    ),
)
def test_every_piece_is_answered_exactly_once_whatever_the_workers_do(speeds, enforced, events):
    simulation, jobs, kills = Simulation(speeds, enforced), [], 0
    for event, number in events:
        executors = [executor for executor in simulation.dispatcher.executors if executor.is_open]
        executor = executors[number % len(executors)]
        if event == "submit":
            jobs.append((number, simulation.submit(number)))
        elif event == "step":
            simulation.step()
        elif event == "replace" or (kills := kills + 1) < 3:
            simulation.add_worker(executor.number, speeds[executor.number], enforced)
            (simulation.dispatcher.close if event == "replace" else simulation.dispatcher.lose)(
                executor
            )
    simulation.run()
    for count, parts in jobs:
        assert sorted(result for part in parts for result in part.results) == list(range(count))
    assert not simulation.dispatcher.queue


def test_unknown_speeds_are_learnt_within_one_map():
    simulation = Simulation([1, 4, 3, 2])
    simulation.submit(400)
    assert simulation.run() < 1.05 * 400 * PIECE / 10
    one, *others = (executor.performance.value for executor in simulation.dispatcher.executors)
    assert [round(value / one) for value in others] == [4, 3, 2]


def test_a_call_waits_for_a_fast_worker_unless_the_queue_is_long():
    simulation = Simulation([1, 10], enforced=True)
    for calls, on_the_slow_one in (1, 0), (5, 0), (30, 2):
        simulation.done_by.clear()
        for _ in range(calls):
            simulation.submit(1)
        simulation.run()
        assert simulation.done_by[0] == on_the_slow_one
