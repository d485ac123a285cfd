"""The pure rollout, driven through seeded orders of events on a fake clock."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rollcluster.master.rollout.actions import Finish, Load, Plan
from rollcluster.master.rollout.canary import Tally, verdict
from rollcluster.master.rollout.machine import Machine
from rollcluster.master.rollout.slots import MAX_DELAY, Order
from rollcluster.wire.messages import Failure

OOPS = Failure("oops")
SINGLETON = "singleton:clock"


class World:
    """Obeys the machine's orders, and knows what each process would really be doing."""

    def __init__(self):
        self.machine = Machine()
        self.now = 0.0
        self.states = {}  # of the living workers
        self.due = []  # reports that healthy processes are about to send
        self.sent = []
        self.loading = []
        self.requested = set()
        self.outcomes = {}
        self.elects = False  # whether each web worker tries for one lock as it starts
        self.holder = None
        self.spent = set()

    def step(self):
        actions = self.machine.step(self.now)
        for action in actions:
            self.perform(action)
        return actions

    def do(self, method, *arguments):
        method(self.machine, *arguments)
        return self.step()

    def hear(self, report):
        match report:
            case "ready", worker:
                if self.states.get(worker) == "boot":
                    self.states[worker] = "ready"
                    worker.holds = ("the lock",) if self.holder is worker else ()
                worker.note_ready()
            case "withdrawn", worker:
                worker.note_withdrawn()
            case "exited", worker:
                self.states.pop(worker, None)
                self.holder = None if self.holder is worker else self.holder
                self.due = [due for due in self.due if due[1] is not worker]
                self.machine.exited(worker, OOPS, self.now)
            case "loaded", generation, outcome:
                self.machine.loaded(generation, outcome)
        self.sent.append(report)
        return self.step()

    def hear_all_but_exits(self):
        while ready := [due for due in self.due if due[0] != "exited"]:
            self.due.remove(ready[0])
            self.hear(ready[0])

    def recycle(self, worker, fate):
        if fate == "limit":
            self.spent.add(worker)
            self.machine.reached_limit(worker)
        worker.is_near_limit |= fate == "near limit"
        worker.needs_recycling |= fate == "recycle"
        self.step()

    def perform(self, action):
        match action:
            case Order(verb, worker):
                self.obey(verb, worker)
            case Load(generation):
                self.loading.append(generation)
            case Finish(generation, failure):
                assert generation not in self.outcomes
                self.outcomes[generation] = failure

    def obey(self, verb, worker):
        before, self.states[worker] = self.states.get(worker), verb
        if verb == "boot":
            assert before is None
            assert self.outcomes.get(worker.generation) is None, "a failed release was started"
            self.due.append(("ready", worker))
            if self.elects and self.holder is None and not worker.slot.exclusive:
                self.holder = worker
        elif verb == "accept":
            assert before in ("ready", "park")
        elif verb == "kill":
            assert before == "boot", "a worker was killed that may have had requests"
            self.due.append(("exited", worker))
        else:
            assert before in ("ready", "accept", "park")
            if (
                before == "accept"
                and not worker.is_awaited
                and worker not in self.spent
                and not self.machine.is_pausing
                and worker.slot in self.machine.goal()
            ):
                assert self.accepting()[worker.slot], "a worker left before its successor came"
            self.due.append(("withdrawn", worker))
            self.due += [("exited", worker)] * (verb == "drain")

    def accepting(self):
        return Counter(worker.slot for worker, state in self.states.items() if state == "accept")

    def reload(self):
        self.requested.add(self.machine.next_generation)
        self.do(Machine.request_reload)

    def load(self, workers=2, singleton=False, **gates):
        generation = self.loading.pop(0)
        sizes = {"web": workers} | ({SINGLETON: 1} if singleton else {})
        self.hear(("loaded", generation, Plan(generation, sizes, **gates)))

    def replace_machine(self):
        """As a restart does."""
        old = self.machine
        self.machine = Machine(old.next_generation, old.scaled)
        self.do(Machine.adopt, old.current, old.slots.workers)
        self.reload()

    def settle(self):
        if self.machine.restarting:
            self.do(Machine.abandon_restart)
        for _ in range(100):
            while self.due:
                self.hear(self.due.pop(0))
            if self.loading:
                self.load()
            self.now += MAX_DELAY
            self.step()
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
            self.world.hear(("loaded", self.world.loading.pop(0), OOPS))
        else:
            self.world.load(**plan)

    @rule(choices=st.lists(CHOICES, min_size=1, max_size=6))
    def reports_arrive_in_any_order(self, choices):
        for choice in choices:
            if due := self.world.due:
                self.world.hear(due.pop(choice % len(due)))

    @rule(choice=CHOICES)
    def a_report_is_repeated(self, choice):
        report = self.world.sent[choice % len(self.world.sent)]
        if report[0] != "withdrawn":
            self.world.hear(report)

    @rule(choice=CHOICES, fate=st.sampled_from(["crash", "recycle", "near limit", "limit"]))
    def a_worker_crashes_or_is_recycled(self, choice, fate):
        if workers := list(self.world.states):
            worker = workers[choice % len(workers)]
            if fate == "crash":
                self.world.hear(("exited", worker))
            else:
                self.world.recycle(worker, fate)

    @rule(act=st.sampled_from(["reload", "reset", "scale"]), size=st.integers(1, 5))
    def something_else_happens(self, act, size):
        world = self.world
        if act == "reload":
            world.reload()
        elif act == "reset":
            world.do(Machine.reset)
        else:
            world.do(Machine.scale, "web", size)

    @rule(act=st.sampled_from(["begin", "withhold", "pin", "abandon", "replace"]))
    def a_restart_moves_on(self, act):
        world = self.world
        if not world.machine.restarting:
            if not world.machine.is_busy:
                world.do(Machine.begin_restart)
        elif act == "withhold":
            world.do(Machine.withhold, [SINGLETON])
        elif act == "pin":
            world.do(Machine.pin_workers)
        elif act == "abandon":
            world.do(Machine.abandon_restart)
        elif act == "replace":
            world.replace_machine()

    @rule(seconds=st.sampled_from([0.1, 1, 6]))
    def time_passes(self, seconds):
        self.world.now += seconds
        self.world.step()

    @invariant()
    def one_worker_accepts_in_a_slot_and_a_singleton_is_alone(self):
        world = self.world
        assert set(world.accepting().values()) <= {1}
        assert sum(worker.slot.exclusive for worker in world.states) <= 1

    def teardown(self):
        """Once the faults end, every request has an outcome, and one release fills every slot."""
        if world := getattr(self, "world", None):
            world.settle()
            assert set(world.outcomes) == world.requested
            newest = max(g for g, failure in world.outcomes.items() if failure is None)
            assert {worker.generation for worker in world.states} == {newest}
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
    world.do(Machine.reset)
    assert world.hear(late) == []


def test_successors_start_together_and_old_workers_stay_until_the_last_one_serves():
    world = World.serving()
    world.reload()
    world.load()
    first, second = world.due
    assert orders(world.hear(second)) == []
    assert orders(world.hear(first)) == [("accept", 0), ("park", 0)]
    assert orders(world.hear(world.due.pop())) == [("accept", 1), ("park", 1)]
    assert orders(world.hear(world.due.pop())) == [("drain", 0), ("drain", 1)]


def test_where_memory_is_short_each_worker_exits_before_the_next_successor_starts():
    world = World.serving()
    world.reload()
    world.load(together=False)
    (ready,) = world.due
    world.due.clear()
    assert orders(world.hear(ready)) == [("accept", 0), ("drain", 0)]
    withdrew, exited = world.due
    assert orders(world.hear(withdrew)) == []
    assert orders(world.hear(exited)) == [("boot", 1)]


def test_only_the_canary_starts_until_it_has_passed():
    world = World.serving(workers=3)
    world.reload()
    world.load(workers=3, canary=5)
    while world.due:
        world.hear(world.due.pop(0))
    assert len(world.states) == 4
    world.now += 5
    assert orders(world.step()) == [("boot", 1), ("boot", 2)]


@given(workers=st.integers(1, 4), together=st.booleans(), seed=st.randoms(use_true_random=True))
def test_an_elected_worker_has_an_elected_successor_after_reloads_and_recycles(
    workers, together, seed
):
    world = World.serving(elects=True, workers=workers)
    for _ in range(4):
        worker = seed.choice(list(world.states))
        change = seed.choice(["reload", "recycle", "limit"])
        if change == "reload":
            world.reload()
            world.load(workers=workers, together=together)
        else:
            world.recycle(worker, "near limit" if change == "limit" else change)
        if change == "limit":
            world.recycle(worker, change)
        while world.due:
            world.hear(world.due.pop(seed.randrange(len(world.due))))
            if workers > 1 and change != "limit":
                assert sum(world.accepting().values()) >= workers - 1
        world.settle()
        assert world.states[world.holder] == "accept"
        assert not any(world.outcomes.values())


@pytest.mark.parametrize(("cause", "stops"), [("unknown", True), ("code", False)])
def test_a_sole_holder_stops_first_only_if_the_import_may_have_failed_on_its_lock(cause, stops):
    world = World.serving(elects=True, workers=1)
    world.reload()
    failure = Failure("oops", cause=cause)
    actions = world.hear(("loaded", world.loading.pop(), failure))
    assert orders(actions) == [("drain", 0)] * stops
    while world.due:
        assert not world.loading
        world.hear(world.due.pop(0))
    if stops:
        assert orders(world.hear(("loaded", world.loading.pop(), failure))) == [("boot", 0)]
        assert 2 not in world.outcomes  # until the old release serves again
        world.hear(world.due.pop())
    assert world.outcomes[2] == failure


def test_streams_that_never_end_bound_the_number_of_draining_workers():
    world = World.serving()
    for _ in range(10):
        world.reload()
        if world.loading:
            world.load()
        world.hear_all_but_exits()
    assert list(world.states.values()).count("drain") == 6
    world.settle()
    assert not any(world.outcomes.values())


def test_the_rollout_of_a_restart_begins_however_many_workers_drain():
    world = World.serving(workers=1)
    for _ in range(3):
        world.reload()
        world.load(workers=1)
        world.hear_all_but_exits()
    assert world.machine.slots.is_crowded(world.machine.goal())
    world.replace_machine()
    assert (world.loading, world.machine.next_generation) == ([5], 6)


def test_back_off_doubles_up_to_a_cap():
    world, delays = World.serving(workers=1), []
    for _ in range(10):
        world.hear(("exited", next(iter(world.states))))
        died = world.now
        while not world.states:
            world.now += 0.25
            world.step()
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
