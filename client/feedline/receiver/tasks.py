"""The scheduler's state: streams, their tasks, the attempts at each task, and the workers that run those."""

from collections import Counter
from dataclasses import dataclass, field

from feedline.receiver.crashes import CrashHistory, Outage, Trace
from feedline.receiver.failures import FailureHistory
from feedline.receiver.prefetch import PrefetchWindow

# A worker sends a heartbeat twice a second. After this much silence, its batches are also requested from others.
SUSPECT_SECONDS = 1.5
# After this much silence, its connection is dropped. The limit doubles each time, so that a very slow link works.
DEAD_SECONDS = 5.0
# The first and the longest delay between probes of a failed worker.
PROBE_SECONDS = (0.1, 2.0)
# A stream uses at least this many workers, if there are as many.
MIN_SUBSET = 8
# A stream can save up for this many hedges.
MAX_HEDGE_BUDGET = 4.0


@dataclass(eq=False)
class Worker:
    """This is what the scheduler knows about one worker."""

    address: str
    # Whether it has answered a probe since it last failed.
    up: bool = False
    # Why it last failed. This is cleared when it answers again.
    failure: str | None = None
    # Whether that failure was a refusal to serve this client, so that waiting for the worker is of no use.
    has_refused: bool = False
    # Whether its address is still among the targets.
    listed: bool = True
    slots: int = 1
    attempts: set["Attempt"] = field(default_factory=set)
    probing: bool = False
    probe_at: float = 0.0
    probe_backoff: float = PROBE_SECONDS[0]
    busy_until: float = 0.0
    last_message_at: float = 0.0
    # Since when a message from it has been expected, or None if none is.
    waiting_since: float | None = None
    silence_limit: float = DEAD_SECONDS
    # The run id in its last answer to a probe. It is empty for a worker that is too old to report one.
    run_id: str = ""
    # Its current outage, or the next one while it is up.
    outage: Outage = field(default_factory=Outage)

    def silence(self, now: float) -> float:
        return 0.0 if self.waiting_since is None else now - self.waiting_since

    def is_healthy(self, now: float) -> bool:
        return self.up and self.silence(now) < SUSPECT_SECONDS


@dataclass(eq=False)
class Task:
    """A task is one request of a stream. It may take several attempts, on different workers."""

    stream: "ScheduledStream"
    attempts: list["Attempt"] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    hedged: bool = False
    not_before: float = 0.0
    # This selects the preferred worker: it is a position in the stream's subset, scaled to the range from 0 to 1. With
    # None, any worker will do.
    affinity: float | None = None
    # A pinned task waits for the preferred worker even if that is busy, because another would first have to read the
    # same data.
    is_pinned: bool = False
    # The workers that have said that they cannot do this task, and when they last did.
    unfit: dict[Worker, float] = field(default_factory=dict)
    failures: FailureHistory = field(default_factory=FailureHistory)
    crashes: CrashHistory = field(default_factory=CrashHistory)

    @property
    def kills_workers(self) -> bool:
        """Whether so many workers have died on it that it must not be sent again as it is."""
        return self.crashes.culprit is not None


@dataclass(eq=False)
class Attempt:
    """An attempt is one Fetch call for a task, on one worker."""

    task: Task
    worker: Worker
    started: float
    # Its position among this client's calls to that worker when it started, counting from 1.
    depth: int
    # Whether the worker was chosen to measure its speed, and not because it should finish first.
    is_trial: bool
    trace: Trace = field(default_factory=Trace)


@dataclass
class Suspension:
    """This records that a worker was suspended from a stream. It is kept afterward, so that the next one is longer."""

    seconds: float
    trial_at: float
    is_active: bool = True


@dataclass
class Timing:
    """This is a moving average of the seconds that a worker takes for one of a stream's batches."""

    seconds: float
    measured_at: float
    # How many times in a row the worker was used only to measure it again.
    trials: int = 0


@dataclass(eq=False)
class ScheduledStream:
    """This is the scheduler's state for one stream. Ranks with the same `ring_key` spread evenly over the fleet."""

    ring_key: str
    rank: int
    world_size: int
    window: PrefetchWindow = field(default_factory=PrefetchWindow)
    # The unfinished tasks, in the order of delivery.
    tasks: list[Task] = field(default_factory=list)
    timings: dict[Worker, Timing] = field(default_factory=dict)
    latency: float | None = None
    hedge_budget: float = MAX_HEDGE_BUDGET
    # When it last started an attempt.
    last_start_at: float = 0.0
    # All listed workers in this rank's order, and the first few of them that have not failed, which get the tasks.
    ring: list[Worker] = field(default_factory=list)
    subset: list[Worker] = field(default_factory=list)
    suspensions: dict[Worker, Suspension] = field(default_factory=dict)
    # How many tasks in a row each worker has failed.
    failure_streaks: Counter[Worker] = field(default_factory=Counter)
    # The workers that lost a task with an affinity to a hedge, and have finished none since.
    lagging: set[Worker] = field(default_factory=set)

    def is_suspended(self, worker: Worker) -> bool:
        return worker in self.suspensions and self.suspensions[worker].is_active

    @property
    def slots(self) -> int:
        return sum(worker.slots for worker in self.subset if worker.up)
