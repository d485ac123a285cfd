"""The pure rollout, driven through seeded orders of events on a fake clock."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rollcluster.master.rollout import events as e
from rollcluster.master.rollout.canary import Tally, verdict
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import MAX_DELAY, Order

OOPS = e.Failure("oops")
SINGLETON = "singleton:clock"


class World:
    """Obeys the machine's orders, and knows what each process would really be doing."""

    def __init__(self):
        self.machine = Machine()
        self.now = 0.0
        self.states = {}  # of the living workers
        self.workers = {}
        self.due = []  # reports that healthy processes are about to send
        self.sent = []
        self.loading = []
        self.requested = set()
        self.outcomes = {}
        self.elects = False  # whether each web worker tries for one lock as it starts
        self.holder = None
        self.spent = set()

    def step(self, event):
        if isinstance(event, e.WorkerExited):
            self.states.pop(event.key, None)
            self.holder = None if self.holder == event.key else self.holder
            self.due = [due for due in self.due if getattr(due, "key", None) != event.key]
        elif isinstance(event, e.WorkerReady) and self.states.get(event.key) == "boot":
            self.states[event.key] = "ready"
            if self.holder == event.key:
                self.step(e.WorkerHolds(event.key, ("the lock",)))
        self.sent.append(event)
        actions = self.machine.step(event, self.now)
        for action in actions:
            self.perform(action)
        return actions

    def perform(self, action):
        match action:
            case Order(verb, worker):
                self.obey(verb, worker)
            case e.Load(generation):
                self.loading.append(generation)
            case e.Finish(generation, failure):
                assert generation not in self.outcomes
                self.outcomes[generation] = failure

    def obey(self, verb, worker):
        before, key = self.states.get(worker.key), worker.key
        self.states[key], self.workers[key] = verb, worker
        if verb == "boot":
            assert before is None
            assert self.outcomes.get(worker.generation) is None, "a failed release was started"
            self.due.append(e.WorkerReady(key))
            if self.elects and self.holder is None and not worker.slot.exclusive:
                self.holder = key
        elif verb == "accept":
            assert before in ("ready", "park")
        elif verb == "kill":
            assert before == "boot", "a worker was killed that may have had requests"
            self.due.append(e.WorkerExited(key, OOPS))
        else:
            assert before in ("ready", "accept", "park")
            if (
                before == "accept"
                and not worker.is_awaited
                and key not in self.spent
                and not self.machine.is_pausing
                and worker.slot in self.machine.goal()
            ):
                assert self.accepting()[worker.slot], "a worker left before its successor came"
            self.due.append(e.WorkerWithdrew(key))
            self.due += [e.WorkerExited(key, OOPS)] * (verb == "drain")

    def accepting(self):
        return Counter(
            self.workers[k].slot for k, state in self.states.items() if state == "accept"
        )

    def reload(self):
        self.requested.add(self.machine.next_generation)
        self.step(e.ReloadRequested())

    def load(self, workers=2, singleton=False, **gates):
        generation = self.loading.pop(0)
        sizes = {"web": workers} | ({SINGLETON: 1} if singleton else {})
        self.step(e.Loaded(e.Plan(generation, sizes, **gates)))

    def replace_machine(self):
        """As a restart does."""
        old = self.machine
        self.machine = Machine(old.next_generation, old.scaled)
        workers = list(old.slots.workers.values())
        self.step(e.Adopted(old.current, workers, old.slots.new_key()))
        self.sent.pop()
        self.reload()

    def settle(self):
        if self.machine.restarting:
            self.step(e.RestartAbandoned())
        for _ in range(100):
            while self.due:
                self.step(self.due.pop(0))
            if self.loading:
                self.load()
            self.now += MAX_DELAY
            self.step(e.TimePassed())
            if not (self.due or self.loading or self.machine.rollout):
                return
        raise AssertionError("the machine never came to rest")

    @classmethod
    def serving(cls, elects=False, **plan):
        world = cls()
        world.elects = elects
        world.reload()
        world.load(**plan)
        world.settle()
        return world


PLANS = st.fixed_dictionaries(
    {
        "workers": st.integers(1, 4),
        "together": st.booleans(),
        "stop_first": st.sampled_from([False, False, False, True]),
        "singleton": st.booleans(),
        "pause": st.sampled_from([0, 0, 1]),
        "canary": st.sampled_from([0, 0, 2]),
    }
)
CHOICES = st.integers(0, 1000)


class Rollouts(RuleBasedStateMachine):
    @initialize(plan=PLANS, elects=st.booleans())
    def start(self, plan, elects):
        self.world = World.serving(elects, **plan)

    @rule(plan=PLANS, fails=st.sampled_from([False, False, False, True]))
    def reload_or_finish_loading(self, plan, fails):
        if not self.world.loading:
            self.world.reload()
        elif fails:
            self.world.step(e.LoadFailed(self.world.loading.pop(0), OOPS))
        else:
            self.world.load(**plan)

    @rule(choices=st.lists(CHOICES, min_size=1, max_size=6))
    def reports_arrive_in_any_order(self, choices):
        for choice in choices:
            if due := self.world.due:
                self.world.step(due.pop(choice % len(due)))

    @rule(choice=CHOICES)
    def a_report_is_repeated(self, choice):
        event = self.world.sent[choice % len(self.world.sent)]
        if isinstance(event, e.WorkerReady | e.WorkerExited | e.Loaded | e.LoadFailed):
            self.world.step(event)

    @rule(choice=CHOICES, fate=st.sampled_from(["crash", "recycle", "near limit", "limit"]))
    def a_worker_crashes_or_is_recycled(self, choice, fate):
        if keys := list(self.world.states):
            key = keys[choice % len(keys)]
            if fate == "crash":
                self.world.step(e.WorkerExited(key, OOPS))
            elif fate == "limit":
                self.world.spent.add(key)
                self.world.step(e.WorkerReachedLimit(key))
            else:
                self.world.step(e.RecycleRequested(key, is_near_limit=fate == "near limit"))

    @rule(act=st.sampled_from(["reload", "reset", "scale"]), size=st.integers(1, 5))
    def something_else_happens(self, act, size):
        world = self.world
        if act == "reload":
            world.reload()
        else:
            world.step(e.ResetRequested() if act == "reset" else e.ScaleRequested("web", size))

    @rule(act=st.sampled_from(["begin", "withhold", "pin", "abandon", "replace"]))
    def a_restart_moves_on(self, act):
        world = self.world
        if not world.machine.restarting:
            if not world.machine.is_busy:
                world.step(e.RestartBegan())
        elif act == "withhold":
            world.step(e.PoolsWithheld(frozenset([SINGLETON])))
        elif act == "pin":
            world.step(e.WorkersPinned())
        elif act == "abandon":
            world.step(e.RestartAbandoned())
        elif act == "replace":
            world.replace_machine()

    @rule(seconds=st.sampled_from([0.1, 1, 6]))
    def time_passes(self, seconds):
        self.world.now += seconds
        self.world.step(e.TimePassed())

    @invariant()
    def one_worker_accepts_in_a_slot_and_a_singleton_is_alone(self):
        world = self.world
        assert set(world.accepting().values()) <= {1}
        assert sum(world.workers[key].slot.exclusive for key in world.states) <= 1

    def teardown(self):
        """Once the faults end, every request has an outcome, and one release fills every slot."""
        if world := getattr(self, "world", None):
            world.settle()
            assert set(world.outcomes) == world.requested
            newest = max(g for g, failure in world.outcomes.items() if failure is None)
            assert {world.workers[key].generation for key in world.states} == {newest}
            assert set(world.states.values()) == {"accept"}
            assert set(world.accepting()) == set(world.machine.goal())


TestRollouts = Rollouts.TestCase
TestRollouts.settings = settings(max_examples=300, stateful_step_count=60)


def orders(actions):
    return [(a.verb, a.worker.slot.number) for a in actions if isinstance(a, Order)]


def test_a_late_ready_report_never_drains_the_old_worker():
    world = World.serving()
    world.reload()
    world.load()
    late = world.due[0]
    world.step(e.ResetRequested())
    assert world.step(late) == []


def test_successors_start_together_and_old_workers_stay_until_the_last_one_serves():
    world = World.serving()
    world.reload()
    world.load()
    first, second = world.due
    assert orders(world.step(second)) == []
    assert orders(world.step(first)) == [("accept", 0), ("park", 0)]
    assert orders(world.step(world.due.pop())) == [("accept", 1), ("park", 1)]
    assert orders(world.step(world.due.pop())) == [("drain", 0), ("drain", 1)]


def test_where_memory_is_short_each_worker_exits_before_the_next_successor_starts():
    world = World.serving()
    world.reload()
    world.load(together=False)
    (ready,) = world.due
    world.due.clear()
    assert orders(world.step(ready)) == [("accept", 0), ("drain", 0)]
    withdrew, exited = world.due
    assert orders(world.step(withdrew)) == []
    assert orders(world.step(exited)) == [("boot", 1)]


def test_only_the_canary_starts_until_it_has_passed():
    world = World.serving(workers=3)
    world.reload()
    world.load(workers=3, canary=5)
    while world.due:
        world.step(world.due.pop(0))
    assert len(world.states) == 4
    world.now += 5
    assert orders(world.step(e.TimePassed())) == [("boot", 1), ("boot", 2)]


@given(workers=st.integers(1, 4), together=st.booleans(), seed=st.randoms(use_true_random=True))
def test_an_elected_worker_has_an_elected_successor_after_reloads_and_recycles(
    workers, together, seed
):
    world = World.serving(elects=True, workers=workers)
    for _ in range(4):
        key = seed.choice(list(world.states))
        change = seed.choice(["reload", "recycle", "limit"])
        if change == "reload":
            world.reload()
            world.load(workers=workers, together=together)
        else:
            world.step(e.RecycleRequested(key, is_near_limit=change == "limit"))
        if change == "limit":
            world.spent.add(key)
            world.step(e.WorkerReachedLimit(key))
        while world.due:
            world.step(world.due.pop(seed.randrange(len(world.due))))
            if workers > 1 and change != "limit":
                assert sum(world.accepting().values()) >= workers - 1
        world.settle()
        assert world.states[world.holder] == "accept"
        assert not any(world.outcomes.values())


@pytest.mark.parametrize(("cause", "stops"), [("unknown", True), ("code", False)])
def test_a_sole_holder_stops_first_only_if_the_import_may_have_failed_on_its_lock(cause, stops):
    world = World.serving(elects=True, workers=1)
    world.reload()
    failure = e.Failure("oops", cause=cause)
    actions = world.step(e.LoadFailed(world.loading.pop(), failure))
    assert orders(actions) == [("drain", 0)] * stops
    while world.due:
        assert not world.loading
        world.step(world.due.pop(0))
    if stops:
        assert orders(world.step(e.LoadFailed(world.loading.pop(), failure))) == [("boot", 0)]
        assert 2 not in world.outcomes  # until the old release serves again
        world.step(world.due.pop())
    assert world.outcomes[2] == failure


def test_streams_that_never_end_bound_the_number_of_draining_workers():
    world = World.serving()
    for _ in range(10):
        world.reload()
        if world.loading:
            world.load()
        while ready := [due for due in world.due if not isinstance(due, e.WorkerExited)]:
            world.due.remove(ready[0])
            world.step(ready[0])
    assert list(world.states.values()).count("drain") == 6
    world.settle()
    assert not any(world.outcomes.values())


def test_back_off_doubles_up_to_a_cap():
    world, delays = World.serving(workers=1), []
    for _ in range(10):
        world.step(e.WorkerExited(next(iter(world.states)), OOPS))
        died = world.now
        while not world.states:
            world.now += 0.25
            world.step(e.TimePassed())
        delays.append(world.now - died)
    assert delays == [0, 0, 0.25, 0.5, 1, 2, 4, 8, 10, 10]


def test_the_canary_is_blamed_only_for_a_clear_difference():
    healthy = Tally(1000, 0)
    assert verdict(Tally(5, 5), healthy, healthy)
    assert verdict(Tally(5, 5), Tally(), Tally())
    assert verdict(Tally(1000, 100), Tally(3000, 30), healthy)
    assert not verdict(Tally(1000, 2), healthy, healthy)
    assert not verdict(Tally(1000, 60), Tally(3000, 150), healthy)
    assert not verdict(Tally(100, 100), Tally(300, 300), healthy)  # an outage that hits both
