"""Takes the measurements for `feedline bench`."""

import json
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

from tqdm import tqdm

from feedline.columns.types import Array
from feedline.pipeline.pipeline import Pipeline
from feedline.stream.client import Client, worker_statuses
from feedline.stream.iterator import StreamIterator
from feedline.stream.reader import StreamReader
from feedline.stream.stream import reader_of
from feedline_server.plan.diagnostics.step import SECONDS, Inspect

READ, WIRE, TRAINER, BATCHING = "read", "wire", "trainer", "batching"
# Batches arrive in bursts, so a measurement of fewer than this many would be unreliable.
_MIN_BATCHES = 4
# Timing the wire takes this many batches, or else this many bytes. The time of a few small batches would depend on
# little but when a busy machine lets each process run.
_WIRE_BATCHES, _WIRE_BYTES = 64, 1 << 20


@dataclass(frozen=True)
class Costs:
    """The result of a benchmark. All times are in seconds per sample.

    Attributes:
        rate: The samples per second that were delivered.
        epochs: How many epochs the measurement read.
        processes: The number of pool processes over all workers.
        sample_bytes: The average size of a sample on the wire.
        batch_bytes: The average size of a batch on the wire.
        stages: The time that a pool process spends in each stage.
        cpu: How much of the time in all stages is CPU time.
        wire: The time to send a sample to the trainer.
        trainer: The time that the trainer spends unpacking and normalizing.
    """

    rate: float
    epochs: float
    processes: int
    sample_bytes: float
    batch_bytes: float
    stages: dict[str, float]
    cpu: float
    wire: float
    trainer: float

    @property
    def limits(self) -> dict[str, float]:
        """The rate that each of the workers, the wire and the trainer would allow alone. They run in parallel."""
        return {"workers": self.processes / sum(self.stages.values()), WIRE: 1 / self.wire, TRAINER: 1 / self.trainer}

    @property
    def bottleneck(self) -> str:
        """The wire, the trainer or, if the workers are the slowest of the three, their slowest stage."""
        limits = self.limits
        slowest = min(limits, key=limits.__getitem__)
        return max(self.stages, key=self.stages.__getitem__) if slowest == "workers" else slowest


def measure(client: Client, pipeline: Pipeline, columns: list[str] | None, seconds: float) -> Costs:
    """Stream the pipeline three times, for about `seconds` in all.

    The first run is the real pipeline. The second runs its steps separately, to time each one. The third sends blank
    batches of the same size, to time the network alone.
    """

    def open_reader(inspect: Inspect, columns: list[str] | None = None) -> StreamReader:
        inspected = Pipeline(pipeline._source, (inspect, *pipeline._steps))
        stream = client.stream(inspected, columns=columns, rank=0, world_size=1, epochs=None, on_error="replace")
        return reader_of(stream)

    first = open_reader(Inspect("time"), columns)
    first.require_batches()
    real = _measure_stream(first, "Streaming", 0.5 * seconds)
    # The first stream has already given every warning that these would give.
    with warnings.catch_warnings(action="ignore"):
        unfused = _measure_stream(open_reader(Inspect("time_apart"), columns), "Timing each step", 0.3 * seconds)
        blank = Inspect("blank", row_bytes=max(1, real.bytes // real.rows))
        batches = max(_MIN_BATCHES, min(_WIRE_BATCHES, _WIRE_BYTES * real.batches // max(1, real.bytes)))
        wire = _measure_stream(open_reader(blank), "Timing the wire", 0.2 * seconds, batches)
    stats = first.stats.to_dict()
    statuses = [status for address, status in worker_statuses(client).items() if address in stats["workers"]]
    # Fused steps cost less than the sum of their separate times, so those times are scaled to the fused total.
    stages = {name: value for name, value in unfused.steps.items() if name != READ}
    stages[BATCHING] = max(0, unfused.totals["wall"] - unfused.totals[READ] - sum(stages.values()))
    scale = (real.totals["wall"] - real.totals[READ]) / sum(stages.values()) / real.timed_rows
    return Costs(
        rate=real.rows / real.seconds,
        epochs=stats["samples"] / first.num_samples,
        processes=max(1, sum(int(str(status["processes"])) for status in statuses if isinstance(status, dict))),
        sample_bytes=real.bytes / real.rows,
        batch_bytes=real.bytes / real.batches,
        stages={READ: real.totals[READ] / real.timed_rows} | {name: value * scale for name, value in stages.items()},
        cpu=real.totals["cpu"] / real.timed_rows,
        wire=wire.seconds / wire.rows,
        trainer=real.unpack_seconds / real.rows,
    )


@dataclass
class _Measurement:
    """The totals of one run."""

    batches: int = 0
    rows: int = 0
    bytes: int = 0
    seconds: float = 0
    unpack_seconds: float = 0
    # These are the seconds that the workers reported for `timed_rows` samples, in total and for each step.
    timed_rows: int = 0
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # The later batches of a bundle may have no report, and a report of a warm-up does not count.
    awaits_report: bool = False

    def add_batch(self, reader: StreamReader, memory: Array) -> int:
        """Add a batch to the totals, and return its number of samples."""
        batch = reader.unpacker.batch(memory)
        self.batches, self.rows, self.bytes = self.batches + 1, self.rows + len(batch), self.bytes + len(memory)
        self.timed_rows += len(batch)
        if SECONDS in batch.schema.names:
            self.bytes -= batch[SECONDS].nbytes
            for report in map(json.loads, filter(None, batch[SECONDS].unique().to_pylist())):
                if "warm_up" in report:
                    self.timed_rows -= report["warm_up"]
                    continue
                for into, values in ((self.steps, report.pop("steps")), (self.totals, report)):
                    for name, value in values.items():
                        into[name] += value
            self.awaits_report = not self.totals or self.timed_rows <= 0
            started = time.perf_counter()
            reader.unpacker.to_arrays(memory)
            self.unpack_seconds += time.perf_counter() - started
        return len(batch)


def _measure_stream(reader: StreamReader, title: str, seconds: float, min_batches: int = _MIN_BATCHES) -> _Measurement:
    """Read a stream for `seconds`. The first fifth is a warm-up, while imports finish and prefetching ramps up."""
    run = _Measurement()
    batches = StreamIterator(reader, lambda memory: run.add_batch(reader, memory))
    with tqdm(desc=title, unit=" samples", unit_scale=True, leave=False) as bar:
        bar.update(next(batches))
        for fraction, least in ((0.2, 1), (0.8, min_batches)):
            run, started = _Measurement(), time.perf_counter()
            while run.batches < least or run.awaits_report or run.seconds < fraction * seconds:
                bar.update(next(batches))
                run.seconds = time.perf_counter() - started
    return run
