"""This test injects seeded faults into real workers. Every stream must equal the undisturbed one, byte for byte.

The seed decides the faults and their order, but not what the workers are doing when each one strikes. To look into a
failure, CHAOS_SEED sets another seed, CHAOS_COUNT another number of faults, and CHAOS_KINDS a regular expression that
selects kinds from the table in chaos_faults.py.
"""

import contextlib
import itertools
import os
import random
import re
import sys
import threading
import time
import traceback
from collections import Counter, deque

import numpy as np
import pytest

import feedline as fl
from chaos_cluster import Cluster, StoppedError
from chaos_faults import FAULTS
from harness import wait_for

FAULTS_AT_ONCE = 6
# The watchdog fails the test when a stream, or a fault that keeps missing, has made no progress for this long.
HANG_SECONDS = 90
TIMEOUT_SECONDS = 60
# These streams are read through a framework, and the others as NumPy arrays.
VIEWS = {"sounds": "torch", "clips": "tensorflow"}
WORKER_FAULTS = [
    "kill a worker",
    "freeze a worker",
    "cut a worker off",
    "silence a bulk channel",
    "cut a connection in mid-batch",
    "cut a bulk channel in mid-batch",
    "add a worker",
    "remove a worker",
    "kill a pool process",
]


def schedule(kinds, count, rng):
    """Return `count` of the kinds in a random order. Each is among them, and the rest follow the table's weights."""
    kinds = [kind for kind in kinds if re.search(os.environ.get("CHAOS_KINDS", ""), kind)]
    rest = [kind for kind in kinds for _ in range(FAULTS[kind][1] - 1)]
    chosen = [*kinds, *itertools.islice(itertools.cycle(rng.sample(rest, len(rest))), max(0, count - len(kinds)))]
    return rng.sample(chosen, len(chosen))


def view_of(name, stream):
    return getattr(stream, VIEWS[name])() if name in VIEWS else stream


def contents(batch):
    """Return a batch as a value that equals another only if the names, dtypes, shapes and bytes do."""

    def value(column):
        if isinstance(column, list):
            return list(map(value, column))
        array = np.asarray(column)
        return array.dtype, array.shape, array.tobytes() if array.dtype.kind in "biuf" else array.tolist()

    return {name: value(column) for name, column in batch.items()}


class Run:
    """A run has a thread for each stream, and several threads that inject faults. The calling thread watches them."""

    def __init__(self, cluster, streams, expected):
        self.cluster, self.streams, self.expected = cluster, streams, expected
        self.hits, self.misses, self.batches = Counter(), Counter(), Counter()
        self.started, self.stalls, self.history, self.failures = time.monotonic(), [], [], []
        # For each stream and each current fault, since when it has made no progress.
        self.waiting_since = {}

    def disturb(self, kinds, seed):
        readers = [self._thread(self._read, name) for name in self.streams]
        try:
            self._read_whole_passes()
            queue = deque(enumerate(kinds))
            injectors = [self._thread(self._inject, queue, seed) for _ in range(FAULTS_AT_ONCE)]
            self._watch(lambda: not any(thread.is_alive() for thread in injectors))
            # Damage that no stream has met yet shows now.
            self._read_whole_passes()
        finally:
            self.cluster.stopping.set()
            for thread in readers:
                thread.join(5)

    def longest_stalls(self):
        """Return the longest wait for a batch, and the longest one while the store and the receiver were up."""

        def while_up(start, end):
            seconds = 0.0
            for down, up in sorted(self.cluster.blackouts):
                if down < end and up > start:
                    seconds, start = seconds + max(0, down - start), up
            return seconds + max(0, end - start)

        longest = max((end - start, name) for start, end, name in self.stalls)
        return longest, max((while_up(start, end), name) for start, end, name in self.stalls)

    def report(self):
        lines = [f"{'hits':>5} {'misses':>6}"]
        lines += [f"{self.hits[kind]:5} {self.misses[kind]:6}  {kind}" for kind in FAULTS if self.hits[kind]]
        lines.append(f"{self.hits.total()} faults in {time.monotonic() - self.started:.0f} s")
        for name, stream in self.streams.items():
            stats = stream.stats()
            lines.append(f"{name}: {stats['batches']} batches, {stats['retries']} retries, {stats['hedges']} hedges")
        lines += [
            f"longest stall{when}: {seconds:.2f} s ({name})"
            for when, (seconds, name) in zip(
                ("", " with the store and the receiver up"), self.longest_stalls(), strict=True
            )
        ]
        return "\n".join(lines)

    def _read(self, name):
        stream = self.streams[name]
        view = view_of(name, stream)
        while True:
            stream.set_epoch(0)
            asked = self.waiting_since[name] = time.monotonic()
            for step, (batch, wanted) in enumerate(zip(view, self.expected[name], strict=True)):
                self.stalls.append((asked, time.monotonic(), name))
                got = contents(batch)
                wrong = [column for column in got | wanted if got.get(column) != wanted.get(column)]
                assert not wrong, f"batch {step} of the stream {name!r} is wrong in {wrong}"
                self.batches[name] += 1
                # This leaves some of the CPU to the workers that are starting.
                self.cluster.sleep(0.05)
                asked = self.waiting_since[name] = time.monotonic()

    def _inject(self, queue, seed):
        while True:
            try:
                number, kind = queue.popleft()
            except IndexError:
                return
            label, rng = f"fault {number} ({kind})", random.Random(f"{seed} {number}")
            self.waiting_since[label] = time.monotonic()
            self._note(f"{label} starts")
            while not FAULTS[kind][0](self.cluster, rng):
                self.misses[kind] += 1
                self.cluster.sleep(0.1)
            self._note(f"{label} is over")
            self.hits[kind] += 1
            del self.waiting_since[label]

    def _read_whole_passes(self):
        goals = {name: self.batches[name] + len(batches) for name, batches in self.expected.items()}
        self._watch(lambda: all(self.batches[name] >= goal for name, goal in goals.items()))

    def _watch(self, is_done):
        while True:
            done, now = is_done(), time.monotonic()
            stuck = [what for what, since in list(self.waiting_since.items()) if now - since > HANG_SECONDS]
            if problems := self.failures + [f"{what} has made no progress for {HANG_SECONDS} s" for what in stuck]:
                print(self.cluster.logs())
                pytest.fail("\n".join([*problems, "The last faults:", *self.history[-30:]]), pytrace=False)
            if done:
                return
            time.sleep(0.1)

    def _note(self, event):
        self.history.append(f"{time.monotonic() - self.started:7.2f} s: {event}")

    def _thread(self, function, *arguments):
        def run():
            try:
                function(*arguments)
            except StoppedError:
                pass
            except Exception:
                self.failures.append(traceback.format_exc())

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread


@pytest.fixture
def cluster(tmp_path, seaweed, monkeypatch):
    with contextlib.closing(Cluster(tmp_path, seaweed)) as cluster:
        monkeypatch.syspath_prepend(tmp_path / "code")
        cluster.start()
        yield cluster
    sys.modules.pop("users_dataset", None)


def disturbed_run(cluster, count, *, only_stream=None, kinds=FAULTS):
    """Inject `count` faults while the streams are read and compared, and return the finished run."""

    def open_streams(client, shards):
        streams = cluster.open_streams(client, shards)
        return {only_stream: streams[only_stream]} if only_stream else streams

    seed = os.environ.get("CHAOS_SEED", count)
    faults = schedule(kinds, int(os.environ.get("CHAOS_COUNT", count)), random.Random(str(seed)))
    if not faults:
        pytest.skip("CHAOS_KINDS selects none of this test's faults")
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.chdir(cluster.folder / "data"),
        fl.local(processes=0) as client,
    ):
        patch.setenv("SLOWNESS", "0")
        streams = open_streams(client, "shards")
        expected = {name: list(map(contents, view_of(name, stream))) for name, stream in streams.items()}
    cluster.wait_until_ready()

    with fl.connect(cluster.addresses, timeout=TIMEOUT_SECONDS) as cluster.client:
        run = Run(cluster, open_streams(cluster.client, cluster.url), expected)
        run.disturb(faults, seed)
        cluster.receiver()
    print(f"\n{run.report()}")
    assert run.hits == Counter(faults)
    assert sum(stream.stats()["retries"] for stream in run.streams.values()) > 0

    cluster.kill_workers()
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not cluster.survivors())
    assert not cluster.survivors()
    return run


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_faults_of_workers_stall_a_stream_for_less_than_five_seconds(cluster):
    """This reads only one stream. All eight keep two cores busy, and a stall then measures the wait for a core."""
    run = disturbed_run(cluster, 200, only_stream="images", kinds=WORKER_FAULTS)
    (longest, _), _ = run.longest_stalls()
    assert longest < 5


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(len(FAULTS), marks=pytest.mark.timeout(600)),
        pytest.param(1000, marks=[pytest.mark.long, pytest.mark.timeout(3600)]),
    ],
)
def test_no_fault_changes_a_stream(cluster, count):
    run = disturbed_run(cluster, count)
    assert cluster.bulk_bytes > sum(run.streams[name].stats()["bytes"] for name in ("images", "shards")) / 4
