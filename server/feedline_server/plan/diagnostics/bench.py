"""The plans of `feedline bench`, which measure the cost of making a batch and of sending it."""

import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from feedline.columns.types import ColumnType, FlatColumn
from feedline.pipeline.steps import Step
from feedline_server.order.base import IndexNode
from feedline_server.plan.builder import Scope
from feedline_server.plan.diagnostics.step import SECONDS
from feedline_server.plan.info import PlanInfo
from feedline_server.plan.nodes.base import Graph
from feedline_server.plan.nodes.batch import BatchCall
from feedline_server.plan.nodes.function import Call
from feedline_server.plan.nodes.pack import PackedValues
from feedline_server.plan.plan import BasePlan, BatchChunk, ChunkSpec, Plan, StreamOptions
from feedline_server.sources.tree import OpenSource

# Rows smaller than this usually come from tables, whose batches are not chunked.
_MIN_CHUNKED_ROW_BYTES = 1 << 10


class TimedPlan(Plan):
    """An ordinary plan that reports each chunk's wall, CPU and read time in the chunk's first row.

    With `each_step`, it also reports the time of every step. A process's first chunk may include imports and the like,
    so that report also has `warm_up`, which is the number of its rows.
    """

    def __init__(
        self, scope: Scope, opened: OpenSource, steps: Sequence[Step], options: StreamOptions, *, each_step: bool
    ) -> None:
        super().__init__(scope, opened, steps, options)
        self.plan_info = dataclasses.replace(self.plan_info, schema=self._schema.append(pa.field(SECONDS, pa.string())))
        self._stopwatch, self._is_warm = _Stopwatch(), False
        if each_step:
            # The kernel's one call for the training recipe would bypass the nodes that are timed.
            self._outputs.random_crops.clear()
            self._time_nodes(self._outputs.graph)
            for node in self._graph.nodes:
                if isinstance(node, BatchCall):
                    self._stopwatch.time_method(node, "run", node.label)

    def make(self, chunk: ChunkSpec) -> BatchChunk:
        self._stopwatch.seconds.clear()
        started = time.process_time()
        made = super().make(chunk)
        wall, cpu = sum(made.seconds.values()), time.process_time() - started
        report = {"wall": wall, "cpu": cpu, "read": made.seconds["read"], "steps": self._stopwatch.seconds}
        if not self._is_warm:
            report["warm_up"], self._is_warm = made.rows, True
        made.columns[SECONDS] = pa.array([json.dumps(report), *[""] * (made.rows - 1)], pa.string())
        return made

    def _time_nodes(self, graph: Graph) -> None:
        # An image node that is used more than once renders its result, so marking all as shared turns fusion off.
        graph.shared = set(graph.nodes)
        for node in graph.nodes:
            if isinstance(node, PackedValues) and node.is_first:
                self._time_nodes(node.graph)
            if isinstance(node, Call):
                # A `DirectWriter` calls these two itself, and not through `value`.
                self._stopwatch.time_method(node, "result", node.label)
                self._stopwatch.time_method(node, "checked_values", node.label)
            elif node.label:
                self._stopwatch.time_method(node, "value" if node.by_row else "column", node.label)


class _Stopwatch:
    """Adds up the time that is spent in methods, by label."""

    def __init__(self) -> None:
        # The labels are in the order in which their methods first return, which is the pipeline's order.
        self.seconds: dict[str, float] = defaultdict(float)
        self._counted = 0.0

    def time_method(self, owner: object, method: str, label: str) -> None:
        """Count the time in a method of `owner` under `label`, less that of the timed methods that it calls."""
        function = getattr(owner, method)

        def timed(*arguments: object) -> object:
            started, counted = time.perf_counter(), self._counted
            try:
                return function(*arguments)
            finally:
                own = time.perf_counter() - started - (self._counted - counted)
                self.seconds[label] += own
                self._counted += own

        setattr(owner, method, timed)


class BlankPlan(BasePlan):
    """Makes rows of zeros, so that a stream's speed shows the cost of the transport alone."""

    def __init__(self, order: IndexNode, row_bytes: int) -> None:
        column_type, is_chunked = ColumnType(pa.uint8(), (row_bytes,)), row_bytes >= _MIN_CHUNKED_ROW_BYTES
        self._field = column_type.field("zeros")
        self.plan_info = PlanInfo(
            schema=pa.schema([self._field]),
            length=order.length,
            groups=order.groups,
            lanes=0,
            classes=(),
            warnings=(),
            allows_padding=True,
            is_chunked=is_chunked,
            in_slab=[(self._field.name, column_type)] if is_chunked else [],
            row_bytes=row_bytes,
            estimated_bytes=0,
        )

    def make(self, chunk: ChunkSpec) -> BatchChunk:
        started, name, columns = time.perf_counter(), self._field.name, {}
        if chunk.in_slab:
            # The slab still holds an earlier batch, which may be another client's.
            chunk.in_slab[name][...] = 0
        else:
            zeros = np.zeros((len(chunk.positions), self.plan_info.row_bytes), np.uint8)
            columns[name] = FlatColumn.stacked(zeros, pa.uint8()).column(self._field.type)
        return BatchChunk(columns, "", len(chunk.positions), [], {"transform": time.perf_counter() - started})
