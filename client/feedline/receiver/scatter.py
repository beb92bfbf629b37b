"""This module splits a batch among the workers that own its lanes, and joins their replies.

With n lanes, position p belongs to lane p % n. A worker reads the least data if it always gets the same lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.columns import collate
from feedline.columns.types import from_numpy
from feedline.receiver.messages import Delivery
from feedline.system.shared_memory import Arena


class SubBatch(NamedTuple):
    """A sub-batch is the positions of a batch that are requested from one worker."""

    # This selects the worker: it is a position in the list of workers, scaled to the range from 0 to 1.
    affinity: float
    # The first run has the lowest position.
    runs: list[range]


def split(positions: range, lanes: int, workers: int, rotation: int, lane: int | None = None) -> list[SubBatch]:
    """Split a batch, keeping adjacent lanes together. If a lane has several workers, `rotation` selects one.

    If `lane` is given, the whole batch lies in that one.
    """
    groups, each = min(lanes, workers), max(1, workers // lanes)
    if groups == 1 or lane is not None:
        return [SubBatch(((lane or 0) * groups // lanes * each + rotation % each + 0.5) / workers, [positions])]
    runs: dict[int, list[range]] = {}
    for first in positions[:lanes]:
        runs.setdefault(first % lanes * groups // lanes, []).append(range(first, positions.stop, lanes))
    return [SubBatch((group * each + rotation % each + 0.5) / workers, own) for group, own in runs.items()]


def join(sub_batches: Sequence[SubBatch], deliveries: Sequence[Delivery], arena: Arena) -> Delivery:
    """Join the replies in position order, in a new slab. The caller still owns the slabs of `deliveries`."""
    positions = [[position for run in sub_batch.runs for position in run] for sub_batch in sub_batches]
    first, flat = min(own[0] for own in positions), np.concatenate(positions)
    batches = [pa.ipc.open_stream(pa.py_buffer(each.view(arena))).read_next_batch() for each in deliveries]
    schema, order = batches[0].schema, from_numpy(np.argsort(flat))
    columns = [
        collate.concat_and_pad(
            field, [batch.column(index) for batch in batches], lambda row: f"position {flat[row]}"
        ).take(order)
        for index, field in enumerate(schema)
    ]
    buffers, start = collate.aligned_ipc_buffers(pa.RecordBatch.from_arrays(columns, schema=schema))
    slab, size = arena.store(buffers, start), sum(map(len, buffers))
    replaced = (
        bad._replace(row=own[bad.row] - first)
        for own, each in zip(positions, deliveries, strict=True)
        for bad in each.replaced
    )
    failed = tuple(address for each in deliveries for address in each.failed)
    # The stats credit a batch to one worker, so rotate among those that contributed.
    credited = deliveries[first // len(flat) % len(deliveries)]
    hedged = any(each.hedged for each in deliveries)
    warnings = tuple(warning for each in deliveries for warning in each.warnings)
    worker, transport = credited.worker, credited.transport
    return Delivery(slab, start, size, tuple(sorted(replaced)), worker, failed, hedged, warnings, transport)
