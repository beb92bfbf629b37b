"""These tests run the receiver's scheduler and prefetch window in a simulated fleet, on a fake clock."""

import math

import pytest

from feedline.receiver.prefetch import MAX_BYTES, PrefetchWindow
from feedline.receiver.scheduler import Scheduler, Start
from feedline.receiver.tasks import ScheduledStream, Task, Timing
from simulation import World


def repeated_fraction(world):
    machines = world.machines.values()
    return sum(machine.started for machine in machines) / sum(machine.served for machine in machines) - 1


@pytest.mark.parametrize(
    ("workers", "world_size", "seed"),
    [(50, 16, 0), *(pytest.param(200, 64, seed, marks=pytest.mark.long) for seed in range(3))],
)
def test_many_workers_and_ranks_scale(workers, world_size, seed):
    world = World(seed)
    world.add_machines(workers, 0.4)
    ranks = world.add_ranks(world_size)
    world.run(10)
    before = [rank.stream.window.taken for rank in ranks]
    efficiency = world.rate(30) / (workers / 0.4)
    # Training goes at the pace of its slowest rank.
    slowest = min(rank.stream.window.taken - taken for rank, taken in zip(ranks, before, strict=True))
    slowest_efficiency = slowest * world_size / 30 / (workers / 0.4)
    print(
        f"of linear: {efficiency:.3f}, slowest rank: {slowest_efficiency:.3f}, repeated: {repeated_fraction(world):.3f}"
    )
    assert efficiency >= 0.9
    assert slowest_efficiency >= 0.8
    assert repeated_fraction(world) < 0.05
    assert max(len(rank.contacted) for rank in ranks) <= 8


@pytest.mark.parametrize("scale", [1, pytest.param(5, marks=pytest.mark.long)])
def test_an_uneven_fleet_scales_while_workers_come_and_go(scale):
    world = World()
    fast, slow = world.add_machines(28 * scale, 0.4), world.add_machines(12 * scale, 1.0)
    world.add_ranks(64 * scale // 5)
    world.run(10)
    for machine, state in zip(world.random.sample(fast, 2 * scale), ["dead", "frozen"] * scale, strict=True):
        machine.state = state
    efficiency = world.rate(30) / (scale * (26 / 0.4 + 12 / 1.0))
    print(f"of linear: {efficiency:.3f}, repeated: {repeated_fraction(world):.3f}")
    assert efficiency >= 0.9
    assert repeated_fraction(world) < 0.05
    assert all(machine.served for machine in slow)


@pytest.mark.parametrize("workers", [1, 4, 30])
def test_one_rank_keeps_all_its_workers_busy(workers):
    world = World()
    world.add_machines(workers, 0.1)
    world.add_ranks(1)
    world.run(10)
    assert world.rate(20) >= 0.93 * workers / 0.1


@pytest.mark.parametrize("slowness", [2, 3, 5, 10, 100])
def test_a_slow_worker_does_not_slow_the_rest(slowness):
    world = World()
    fast = world.add_machines(4, 0.05)
    (slow,) = world.add_machines(1, 0.05 * slowness)
    world.add_ranks(1)
    assert world.rate(20) >= 0.93 * 4 / 0.05
    assert slow.served < min(machine.served for machine in fast)


@pytest.mark.parametrize(("workers", "is_busy", "seconds"), [(1, False, 0.1), (1, True, 0.025), (2, False, 0.025)])
def test_the_clock_ticks_fast_only_while_a_hedge_or_a_retry_may_come_due(workers, is_busy, seconds):
    world = World()
    world.add_machines(workers, 0.1)
    (rank,) = world.add_ranks(1)
    world.run(1)
    if is_busy:
        rank.scheduler.on_busy(rank.stream.tasks[0].attempts[0], world.now)
    assert rank.scheduler.tick_seconds(world.now) == seconds


def test_a_new_worker_gets_work_at_once():
    world = World()
    world.add_machines(2, 0.1)
    world.add_ranks(1, step_seconds=0.2)
    world.run(10)
    (new,) = world.add_machines(1, 0.1)
    world.run(1)
    assert new.served


@pytest.mark.parametrize("state", ["dead", "frozen", "busy", "faulty"])
@pytest.mark.parametrize("step_seconds", [0, 0.3])
def test_failed_workers_are_avoided_and_used_again_when_they_recover(state, step_seconds):
    world = World()
    healthy, *others = world.add_machines(6, 0.1)
    (rank,) = world.add_ranks(1, step_seconds)
    world.run(10)
    for machine in others:
        machine.state = state
    world.run(10)
    assert world.rate(10) >= 0.9 / max(0.1, step_seconds)
    assert rank.longest_wait < 4
    served = [machine.served for machine in others]
    for machine in others:
        machine.state = "up"
    healthy.state = "dead"
    world.run(10)
    assert all(machine.served > before for machine, before in zip(others, served, strict=True))


def test_a_worker_that_was_slow_is_used_again():
    world = World()
    _, other = world.add_machines(2, 0.1)
    other.seconds = 3
    world.add_ranks(1)
    world.run(100)
    other.seconds = 0.1
    world.run(25)
    assert world.rate(10) >= 0.9 * 2 / 0.1


def test_a_batch_is_hedged_when_its_worker_hangs_with_a_heartbeat():
    world = World()
    _, stuck = world.add_machines(2, 0.1)
    (rank,) = world.add_ranks(1)
    world.run(10)
    stuck.seconds = 1000
    assert world.rate(30) >= 0.8 / 0.1
    assert rank.longest_wait < 4


def test_a_rejected_hedge_is_sent_again():
    world = World()
    other, stuck = world.add_machines(2, 0.1)
    world.add_ranks(1)
    world.run(10)
    stuck.seconds, other.state = 1000, "busy"
    world.run(10)
    other.state = "up"
    assert world.rate(30) >= 0.7 / 0.1


@pytest.mark.parametrize(("with_batch_ready", "turns"), [("", "abcabcabc"), ("a", "bcbcbcbcb"), ("abc", "abcabcabc")])
def test_the_streams_of_one_client_take_turns_at_a_full_worker(with_batch_ready, turns):
    scheduler, streams = Scheduler(), [ScheduledStream(name, 0, 1) for name in "abc"]
    scheduler.set_addresses(["w:1"])
    scheduler.on_probe_reply(worker := scheduler.workers["w:1"], slots=1, now=0)
    for stream in streams:
        stream.timings[worker] = Timing(seconds=1, measured_at=0)
        stream.tasks += [Task(stream) for _ in range(10)]
        stream.window.requested += 10
        if stream.ring_key in with_batch_ready:
            stream.window.deliver(1000)
        scheduler.add_stream(stream)
    served = ""
    for now in range(1, 10):
        (attempt,) = (action.attempt for action in scheduler.decide(now) if isinstance(action, Start))
        served += attempt.task.stream.ring_key
        scheduler.on_finished(attempt, now + 1)
    assert served == turns


def test_a_trainer_that_stops_reading_stops_the_work():
    world = World()
    machines = world.add_machines(4, 0.1)
    (rank,) = world.add_ranks(1)
    world.run(10)
    rank.step_seconds = math.inf
    world.run(100)
    assert sum(machine.served for machine in machines) - world.taken() <= rank.stream.slots + 2


def fill(window):
    while window.has_room:
        window.requested += 1
    return window.requested - window.taken


@pytest.mark.parametrize(("size", "most"), [(1000, 102), (154_000_000, MAX_BYTES // 154_000_000), (MAX_BYTES, 2)])
def test_prefetch_grows_with_demand_up_to_the_byte_cap_and_shrinks_again(size, most):
    window = PrefetchWindow()
    for _ in range(500):
        fill(window)
        window.deliver(size)
        window.take(slots=100)
    assert fill(window) == most
    for _ in range(30_000):
        fill(window)
        while window.delivered < window.requested:
            window.deliver(size)
        window.take(slots=100)
    assert fill(window) == 2
