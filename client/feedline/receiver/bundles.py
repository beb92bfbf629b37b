"""A bundle is several small batches in one request. This module sizes bundles and splits them into batches again.

For small batches of a table, the round trip costs more than the rows do.
"""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from feedline.columns import collate
from feedline.receiver.messages import Delivery
from feedline.system.shared_memory import Arena

# The first 64 batches are requested singly, and bundles then grow by one for every 4 batches delivered. Reading just
# the start of a stream thus stays cheap.
_UNBUNDLED_BATCHES, _GROWTH_INTERVAL = 64, 4
_MAX_BATCHES = 64
_MAX_BYTES = 6 << 20
# This keeps a request short even when its rows are expensive to compute.
_MAX_SECONDS = 0.05
# From this size on, a batch is placed so that its largest buffer is aligned, which saves the trainer a copy.
_MIN_ALIGNED_BYTES = 1 << 17


def bundle_size(delivered: int, batch_bytes: float, batch_seconds: float) -> int:
    """Return how many batches to request at once, given the number delivered and the last one's size and time."""
    limit = min(_MAX_BATCHES, _MAX_BYTES / max(1, batch_bytes), _MAX_SECONDS / max(1e-6, batch_seconds))
    return max(1, min((delivered - _UNBUNDLED_BATCHES) // _GROWTH_INTERVAL, int(limit)))


def split(bundle: Delivery, lengths: Sequence[int], arena: Arena) -> Iterator[Delivery]:
    """Copy each batch of the bundle into a new slab. The caller still owns the bundle's slab."""
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(bundle.view(arena)))
    head = (message := messages.read_next_message()).serialize()
    whole = pa.ipc.read_record_batch(messages.read_next_message(), pa.ipc.read_schema(message))
    for first, stop in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        batch = whole.slice(first, stop - first)
        if bundle.size // len(lengths) < _MIN_ALIGNED_BYTES:
            buffers, start = [memoryview(head).cast("B"), memoryview(batch.serialize()).cast("B")], 0
        else:
            buffers, start = collate.aligned_ipc_buffers(batch)
        slab, size = arena.store(buffers, start), sum(map(len, buffers))
        replaced = tuple(bad._replace(row=bad.row - first) for bad in bundle.replaced if first <= bad.row < stop)
        yield bundle._replace(slab=slab, start=start, size=size, replaced=replaced)
        bundle = bundle._replace(failed=(), hedged=False)
