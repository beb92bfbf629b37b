"""The scheduler decides which worker is asked for which batch, and when to give up on a worker.

Each stream uses a subset of the workers, taken from a hash ring so that the ranks spread evenly over a large fleet.
`balancing` chooses among those, and `tasks` has the state that both work on.

When the trainer is blocked on a late batch, the scheduler hedges: it sends a second request to another worker, and
cancels the slower one. When a worker goes silent, its tasks go to others. It is then disconnected, and probed with
exponential backoff until it answers.

A worker that is unfit for a task, or that fails several in a row, is suspended from that stream. It gets one trial task
at growing intervals, and returns when it finishes one. A task fails only when every listed worker is unfit for it.

This is a state machine with no I/O and no clock. Its driver reports events through the `on_...` methods, calls `decide`
after each event and every few hundredths of a second, and carries out the actions that it returns.
"""

import hashlib
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from feedline.receiver import balancing
from feedline.receiver.crashes import Outage
from feedline.receiver.tasks import (
    DEAD_SECONDS,
    MAX_HEDGE_BUDGET,
    MIN_SUBSET,
    PROBE_SECONDS,
    SUSPECT_SECONDS,
    Attempt,
    ScheduledStream,
    Suspension,
    Task,
    Worker,
)

# A worker that has rejected a request gets no other for this long.
_BUSY_SECONDS = 0.05
# `decide` is called this often while a hedge or a retry may come due, and otherwise.
_SHORT_TICK_SECONDS, _LONG_TICK_SECONDS = 0.025, 0.1
# Each finished batch adds this fraction of a hedge to its stream's budget.
_HEDGES_PER_BATCH = 0.03
# A batch this late is hedged even when the budget is spent.
_OVERDUE_SECONDS = 2.5
# The first and the longest time that a suspended worker waits for a trial task.
_SUSPENSION_SECONDS = (1.0, 8.0)
_FAILURES_UNTIL_SUSPENDED = 3
# While a task waits for a worker that is down, the unfit ones are asked again at this interval.
UNFIT_RETRY_SECONDS = 2.0


class Start(NamedTuple):
    """The driver is to start this attempt's Fetch call."""

    attempt: Attempt


class Cancel(NamedTuple):
    """The driver is to cancel this attempt's Fetch call."""

    attempt: Attempt


class Probe(NamedTuple):
    """The driver is to call the worker's Status, and report the outcome."""

    worker: Worker


class Disconnect(NamedTuple):
    """The driver is to close the connection to the worker."""

    worker: Worker


class GiveUp(NamedTuple):
    """No worker can do this task, or one of its samples kills workers. It has been removed from its stream."""

    task: Task


Action = Start | Cancel | Probe | Disconnect | GiveUp


class Scheduler:
    """The scheduler assigns the tasks of all of a client's streams to workers."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        # The driver clears this while a name has not been looked up yet, since that may bring more workers.
        self.knows_all_workers = True
        self._streams: list[ScheduledStream] = []
        self._actions: list[Action] = []
        # The workers that have been called or have failed, as an ordered set. Only these are checked in `decide`, so
        # the rest of a large fleet costs nothing.
        self._watched: dict[Worker, None] = {}

    # These methods set the workers and the streams.

    def set_addresses(self, addresses: Iterable[str]) -> None:
        """Set the list of workers. One that leaves the list finishes its current tasks, and gets no more."""
        wanted = set(addresses)
        for address in sorted(wanted - self.workers.keys()):
            self.workers[address] = Worker(address)
        for worker in self.workers.values():
            worker.listed = worker.address in wanted
            if not worker.listed:
                self._watched[worker] = None
        for stream in self._streams:
            self._build_ring(stream)

    def add_stream(self, stream: ScheduledStream) -> None:
        self._streams.append(stream)
        self._build_ring(stream)

    def remove_stream(self, stream: ScheduledStream) -> None:
        self._streams.remove(stream)
        for task in list(stream.tasks):
            self._remove_task(task)

    def ranked(self, key: str) -> list[Worker]:
        """Return the listed workers in an order that depends only on `key`, so that all clients agree on it."""
        listed = (worker for worker in self.workers.values() if worker.listed)
        return sorted(listed, key=lambda worker: hashlib.blake2b(f"{key}\0{worker.address}".encode()).digest())

    def has_none_left(self, unfit: Container[Worker]) -> bool:
        """Return whether every listed worker is unfit or refuses this client. One that is down may yet come back."""
        listed = [worker for worker in self.workers.values() if worker.listed]
        is_complete = bool(listed) and self.knows_all_workers
        return is_complete and all(worker in unfit or worker.has_refused for worker in listed)

    # These methods report events.

    def on_message(self, worker: Worker, now: float) -> None:
        worker.last_message_at = now
        worker.waiting_since = now if worker.attempts or worker.probing else None

    def on_probe_reply(self, worker: Worker, slots: int, now: float, run_id: str = "") -> None:
        worker.outage.is_checked, worker.outage.has_survived = True, bool(run_id) and run_id == worker.run_id
        worker.run_id, worker.outage = run_id, Outage()
        worker.up, worker.failure, worker.probing, worker.slots = True, None, False, max(1, slots)
        worker.has_refused = False
        self.on_message(worker, now)
        self._choose_subsets()

    def on_lost(self, worker: Worker, reason: str, now: float, *, has_died: bool = False) -> None:
        """The worker cannot be reached. Its batches go elsewhere, and it is probed until it answers.

        `has_died` says that its connection broke, as opposed to going silent.
        """
        if worker.failure is not None and worker.probing:
            worker.outage.is_checked = True
        for attempt in list(worker.attempts):
            task = attempt.task
            task.failed.append(worker.address)
            if not (has_died and task.crashes.record(worker.outage, attempt.trace, now)):
                task.failures.record(now - attempt.started)
            self._cancel(attempt)
        worker.up, worker.failure, worker.probing, worker.waiting_since = False, reason, False, None
        worker.probe_at = now + worker.probe_backoff
        worker.probe_backoff = min(2 * worker.probe_backoff, PROBE_SECONDS[1])
        self._watched[worker] = None
        self._actions.append(Disconnect(worker))
        for stream in self._streams:
            stream.timings.pop(worker, None)
            stream.lagging.discard(worker)
        self._choose_subsets()

    def on_finished(self, attempt: Attempt, now: float) -> None:
        """The attempt has its answer. Any other attempt at the same task is cancelled."""
        task, worker, stream = attempt.task, attempt.worker, attempt.task.stream
        self._detach(attempt)
        self.on_message(worker, now)
        worker.probe_backoff, worker.silence_limit = PROBE_SECONDS[0], DEAD_SECONDS
        latency = now - attempt.started
        balancing.measure(attempt, latency, now)
        stream.latency = latency if stream.latency is None else stream.latency + (latency - stream.latency) / 8
        stream.hedge_budget = min(MAX_HEDGE_BUDGET, stream.hedge_budget + _HEDGES_PER_BATCH)
        stream.failure_streaks.pop(worker, None)
        stream.lagging.discard(worker)
        if stream.is_suspended(worker) and attempt.started >= stream.suspensions[worker].trial_at:
            stream.suspensions[worker].is_active = False
            self._choose_subsets()
        for slower in task.attempts:
            if slower.started < attempt.started:
                # The slower attempt's real time is unknown, so count twice what it has taken so far.
                balancing.measure(slower, 2 * (now - slower.started), now)
                if task.affinity is not None:
                    stream.lagging.add(slower.worker)
                if stream.is_suspended(slower.worker):
                    self._suspend(stream, slower.worker, now)
        self._remove_task(task)

    def on_busy(self, attempt: Attempt, now: float) -> None:
        """The worker rejected the attempt because it is busy."""
        self._detach(attempt)
        self.on_message(attempt.worker, now)
        attempt.worker.busy_until = now + _BUSY_SECONDS

    def on_transient_error(self, attempt: Attempt, now: float) -> None:
        """The worker is reachable, but failed to make this batch. The task is retried with backoff."""
        self.on_busy(attempt, now)
        task, worker = attempt.task, attempt.worker
        task.failed.append(worker.address)
        task.failures.record(now - attempt.started)
        task.not_before = now + min(1.0, 0.05 * (len(task.failed) - 1))
        task.stream.failure_streaks[worker] += 1
        if task.stream.failure_streaks[worker] >= _FAILURES_UNTIL_SUSPENDED:
            self._suspend(task.stream, worker, now)

    def on_unfit(self, attempt: Attempt, now: float) -> None:
        """The worker cannot do this task, though another may."""
        task, worker = attempt.task, attempt.worker
        self._detach(attempt)
        self.on_message(worker, now)
        task.failed.append(worker.address)
        task.unfit[worker] = now
        self._suspend(task.stream, worker, now)

    # These methods make the decisions.

    def decide(self, now: float) -> list[Action]:
        for worker in list(self._watched):
            self._check_worker(worker, now)
        # The streams share the workers' slots, so they take turns. Those that have no batch ready go first.
        for stream in sorted(self._streams, key=lambda stream: (not stream.window.is_starved, stream.last_start_at)):
            self._give_up(stream)
            self._probe_subset(stream, now)
            self._assign(stream, now)
            self._hedge(stream, now)
        actions, self._actions = self._actions, []
        return actions

    def tick_seconds(self, now: float) -> float:
        """Return how soon to call `decide` again if nothing happens. Each wake-up costs CPU time."""
        if not any(stream.tasks for stream in self._streams):
            return _LONG_TICK_SECONDS
        workers = self.workers.values()
        may_come_due = len(workers) > 1 or any(not worker.up or now < worker.busy_until for worker in workers)
        return _SHORT_TICK_SECONDS if may_come_due else _LONG_TICK_SECONDS

    def _check_worker(self, worker: Worker, now: float) -> None:
        """Time out a silent worker, forget one that has left the list, and probe one that needs it."""
        if worker.silence(now) > worker.silence_limit:
            reason = f"silent for {worker.silence_limit:.0f} s"
            worker.silence_limit *= 2 if worker.attempts else 1
            self.on_lost(worker, reason, now)
        if worker.attempts:
            return
        if not worker.listed:
            worker.outage.is_checked = True
            del self.workers[worker.address], self._watched[worker]
            self._actions.append(Disconnect(worker))
        elif worker.waiting_since is not None or (worker.failure is not None and now >= worker.probe_at):
            self._probe(worker, now)

    def _give_up(self, stream: ScheduledStream) -> None:
        for task in [task for task in stream.tasks if task.failed]:
            if task.kills_workers or (task.unfit and self.has_none_left(task.unfit)):
                self._remove_task(task)
                self._actions.append(GiveUp(task))

    def _probe_subset(self, stream: ScheduledStream, now: float) -> None:
        # When one worker goes silent, idle ones may have too. Probe them all at once, because finding out with one
        # batch after another would add up the timeouts.
        any_silent = any(worker.silence(now) > SUSPECT_SECONDS / 2 for worker in stream.subset)
        for worker in stream.subset:
            is_idle = not worker.attempts and now - worker.last_message_at > SUSPECT_SECONDS / 2
            if not worker.up or (any_silent and is_idle):
                self._probe(worker, now)

    def _assign(self, stream: ScheduledStream, now: float) -> None:
        for task in stream.tasks:
            if now < task.not_before or any(attempt.worker.is_healthy(now) for attempt in task.attempts):
                continue
            if now < task.crashes.not_before or (task.failed and task.crashes.awaits_probe):
                continue
            if task.unfit:
                self._reassign(task, now)
                continue
            if stream.suspensions and not task.failed and (suspended := balancing.due_for_trial(stream, now)):
                self._start(task, suspended, now, is_trial=True)
                continue
            if preferred := balancing.preferred_worker(task, now):
                if preferred.up and now >= preferred.busy_until and len(preferred.attempts) < preferred.slots:
                    self._start(task, preferred, now)
                continue
            candidates = list(balancing.candidates(task, now))
            if trial := next((worker for worker in candidates if balancing.needs_trial(stream, worker, now)), None):
                self._start(task, trial, now, is_trial=True)
                continue
            best = balancing.earliest_finish(stream, candidates, now)
            # If the best worker is full, waiting for it still beats using a slower one.
            if best is None or len(best[1].attempts) >= best[1].slots:
                return
            self._start(task, best[1], now)

    def _reassign(self, task: Task, now: float) -> None:
        """Find a worker for a task that some are unfit for. If only those are up, ask them again now and then."""
        for worker in (others := balancing.workers_for(task)):
            if not worker.up:
                self._probe(worker, now)
        candidates = balancing.candidates(task, now)
        if not others and not task.attempts:
            due = (worker for worker, since in task.unfit.items() if now - since > UNFIT_RETRY_SECONDS)
            candidates = (worker for worker in due if worker.listed and worker.is_healthy(now))
        free = (worker for worker in candidates if len(worker.attempts) < worker.slots and now >= worker.busy_until)
        if best := min(free, key=lambda worker: len(worker.attempts) / worker.slots, default=None):
            self._start(task, best, now)

    def _suspend(self, stream: ScheduledStream, worker: Worker, now: float) -> None:
        (seconds, longest), last = _SUSPENSION_SECONDS, stream.suspensions.get(worker)
        if not worker.listed or (last is not None and now < last.trial_at):
            return
        if last is not None and (last.is_active or now - last.trial_at < longest):
            seconds = min(2 * last.seconds, longest)
        stream.suspensions[worker] = Suspension(seconds, now + seconds)
        self._choose_subsets()

    def _hedge(self, stream: ScheduledStream, now: float) -> None:
        """Send a second request for the batch that blocks the trainer, if it is late."""
        window = stream.window
        if not stream.tasks or not window.is_starved or not (task := stream.tasks[0]).attempts:
            return
        # A hedge that was rejected or lost does not count, so the task may be hedged again.
        if task.hedged and sum(attempt.worker.is_healthy(now) for attempt in task.attempts) != 1:
            return
        age = now - task.attempts[-1].started
        overdue = age > max(_OVERDUE_SECONDS, 3 * (stream.latency or 0))
        # A trial is expected to be slow, so it is hedged sooner.
        tolerance = 1 if task.attempts[-1].is_trial else 2
        is_late = stream.latency is not None and age > 0.02 + tolerance * stream.latency
        # A lagging worker keeps getting its tasks, so that it can catch up, but each is hedged as soon as it is late.
        overdue = overdue or (is_late and task.attempts[-1].worker in stream.lagging and not task.crashes.is_traced)
        if not overdue and (task.affinity is not None or task.crashes.is_traced):
            return
        if not overdue and (task.hedged or stream.hedge_budget < 1 or not is_late):
            return
        candidates = list(balancing.candidates(task, now))
        best = balancing.earliest_finish(stream, candidates, now)
        worker = best[1] if best is not None and best[0] < age else None
        if worker is None and overdue:
            worker = next((worker for worker in candidates if not worker.attempts), None)
        if worker is not None:
            task.hedged = True
            stream.hedge_budget = max(0.0, stream.hedge_budget - 1)
            self._start(task, worker, now)

    def _build_ring(self, stream: ScheduledStream) -> None:
        ring = self.ranked(stream.ring_key)
        first = stream.rank * len(ring) // stream.world_size
        stream.ring = ring[first:] + ring[:first]
        stream.timings = {worker: timing for worker, timing in stream.timings.items() if worker.listed}
        stream.suspensions = {worker: each for worker, each in stream.suspensions.items() if worker.listed}
        stream.failure_streaks = Counter({worker: n for worker, n in stream.failure_streaks.items() if worker.listed})
        stream.lagging = {worker for worker in stream.lagging if worker.listed}
        self._choose_subsets()

    def _choose_subsets(self) -> None:
        for stream in self._streams:
            size = max(MIN_SUBSET, -(-2 * len(stream.ring) // stream.world_size))
            alive = [worker for worker in stream.ring if worker.listed and worker.failure is None]
            stream.subset = ([worker for worker in alive if not stream.is_suspended(worker)] or alive)[:size]

    def _probe(self, worker: Worker, now: float) -> None:
        if not worker.probing:
            worker.probing = True
            self._call(worker, Probe(worker), now)

    def _start(self, task: Task, worker: Worker, now: float, *, is_trial: bool = False) -> None:
        attempt = Attempt(task, worker, now, len(worker.attempts) + 1, is_trial)
        task.attempts.append(attempt)
        task.stream.last_start_at = now
        worker.attempts.add(attempt)
        self._call(worker, Start(attempt), now)

    def _call(self, worker: Worker, action: Action, now: float) -> None:
        if worker.waiting_since is None:
            worker.waiting_since = now
        self._watched[worker] = None
        self._actions.append(action)

    def _remove_task(self, task: Task) -> None:
        task.stream.tasks.remove(task)
        for attempt in list(task.attempts):
            self._cancel(attempt)

    def _cancel(self, attempt: Attempt) -> None:
        self._detach(attempt)
        self._actions.append(Cancel(attempt))

    def _detach(self, attempt: Attempt) -> None:
        attempt.task.attempts.remove(attempt)
        attempt.worker.attempts.remove(attempt)
