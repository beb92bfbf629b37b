"""Concatenates the chunks of a batch, and pads their rows or checks that they have the same shape."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.columns.deferred.normalize import ALIGNMENT
from feedline.columns.types import Array, ColumnType, FlatColumn, from_numpy, to_numpy
from feedline.columns.unpack import RowEncoding
from feedline.errors import PipelineError

MAX_BATCH_BYTES = 2_000_000_000
_KEY = b"feedline.pad"


def with_padding(field: pa.Field, fill: Any, multiple: int | list[int]) -> pa.Field:
    """Record in a field's metadata how to pad it. `multiple` is for all axes that vary, or one for each axis."""
    value = check_fill(field.name, ColumnType.of(field), fill)
    return field.with_metadata((field.metadata or {}) | {_KEY: json.dumps([value, multiple])})


def fill_of(field: pa.Field) -> Any:
    """Return the value that a column is padded with, or None if it is not padded."""
    return json.loads((field.metadata or {}).get(_KEY, "[null]"))[0]


def check_fill(name: str, column_type: ColumnType, fill: Any) -> Any:
    """Return the value that `fill` stands for in a column, or raise PipelineError if the column cannot hold it."""
    value, dtype = fill, column_type.numpy_dtype
    if dtype.hasobject:
        value, fits = value or "", value == 0 or isinstance(value, str)
    elif isinstance(value, str) or dtype.kind == "f":
        fits = not isinstance(value, str)
    else:
        limits = np.iinfo(dtype) if dtype.kind in "iu" else None
        fits = value == value // 1 and (limits.min <= value <= limits.max if limits else value in (0, 1))
    if not fits:
        raise PipelineError(f"batch(pad): the column {name!r} is {column_type}, and cannot hold {fill!r}.")
    return value


def needs_equal_shapes(field: pa.Field) -> bool:
    """Return whether rows of different shapes are an error, since the column is not padded, ragged or sparse."""
    return RowEncoding.of(field) is RowEncoding.DENSE and _KEY not in (field.metadata or {})


def concat_and_pad(field: pa.Field, chunks: Sequence[pa.Array], name: Callable[[int], str]) -> pa.Array:
    """Build one column of a batch from its chunks. `name` gives a row's name for error messages."""
    column = pa.concat_arrays(chunks) if len(chunks) > 1 else chunks[0]
    if (column_type := ColumnType.of(field)).is_fixed or RowEncoding.of(field) is not RowEncoding.DENSE:
        return column
    flat = FlatColumn.of(column)
    if not needs_equal_shapes(field):
        return _padded(flat, column_type, *json.loads(field.metadata[_KEY])).column(field.type)
    if len(others := np.flatnonzero((flat.shapes != flat.shapes[0]).any(axis=1))):
        raise shape_mismatch(
            field, flat.shapes[0].tolist(), name(0), flat.shapes[others[0]].tolist(), name(int(others[0]))
        )
    return column


def shape_mismatch(
    field: pa.Field, shape: Sequence[int], name: str, other: Sequence[int], other_name: str
) -> PipelineError:
    """Return the error for two rows of a batch whose shapes differ."""
    if ColumnType.of(field).is_image and tuple(shape[:2]) != tuple(other[:2]):
        return PipelineError(
            "batch(): images differ in size "
            f"({shape[0]}x{shape[1]} in {name}, {other[0]}x{other[1]} in {other_name}). "
            f"Add T.Resize((h, w)) or a crop before it, or leave {field.name!r} out of columns=. To keep their "
            f'sizes, pass pad={{{field.name!r}: 0}} or collate="list".'
        )
    return PipelineError(
        f"batch(): the rows of {field.name!r} differ in shape ({tuple(shape)} in {name}, {tuple(other)} in "
        f"{other_name}). Give them one shape, or pad every axis with pad={{{field.name!r}: 0}}."
    )


def check_batch_bytes(rows: int, size: int, limit: int = MAX_BATCH_BYTES) -> None:
    if size > limit:
        raise PipelineError(
            f"batch(): {rows:,} samples would take {size:,} bytes, and the limit is {limit:,}. "
            "Use a smaller batch, or smaller images or sequences."
        )


def _padded(flat: FlatColumn, column_type: ColumnType, value: float | str, multiple: int | list[int]) -> FlatColumn:
    rounded = (-(-flat.shapes.max(axis=0) // multiple) * multiple).tolist()
    shape = [side or most for side, most in zip(column_type.shape, rounded, strict=True)]
    if (flat.shapes == shape).all():
        return flat
    rows, dtype = len(flat.shapes), column_type.numpy_dtype
    check_batch_bytes(
        rows, rows * ColumnType(column_type.dtype if column_type.is_numeric else pa.int64(), tuple(shape)).row_bytes
    )
    fill = str(value).encode() if column_type.dtype == pa.binary() else value if dtype.kind in "fO" else int(value)
    out: Array = np.full((rows, *shape), fill, dtype)
    if column_type.is_sequence:
        out[np.arange(shape[0]) < flat.shapes[:, :1]] = to_numpy(flat.values).reshape(-1, *shape[1:])
    else:
        for target, row in zip(out, flat.rows(), strict=True):
            target[tuple(map(slice, row.shape))] = row
    return FlatColumn.uniform(from_numpy(out, column_type.dtype), rows, shape)


class _BufferCollector:
    """A file-like object that keeps a view of each buffer written to it. Arrow writes columns without copying them."""

    closed = False

    def __init__(self) -> None:
        self.views: list[memoryview] = []

    def write(self, data: bytes) -> None:
        if len(data):
            self.views.append(memoryview(data).cast("B"))


def ipc_buffers(batch: pa.RecordBatch) -> list[memoryview]:
    """Return the buffers that make up a batch's Arrow IPC stream, without copying any column."""
    collector = _BufferCollector()
    with pa.ipc.new_stream(pa.PythonFile(collector, "w"), batch.schema) as writer:
        writer.write_batch(batch)
    return collector.views


def offset_of_largest(buffers: Sequence[memoryview]) -> int:
    """Return where the largest buffer starts once they are joined. That byte is the one that is aligned in memory."""
    sizes = [len(buffer) for buffer in buffers]
    return sum(sizes[: sizes.index(max(sizes))])


def aligned_ipc_buffers(batch: pa.RecordBatch) -> tuple[list[memoryview], int]:
    """Return `ipc_buffers`, and the offset in aligned memory at which they start if the largest is to be aligned."""
    buffers = ipc_buffers(batch)
    return buffers, -offset_of_largest(buffers) % ALIGNMENT
