"""Checks the guarantees about order, types, resuming and failures for every pipeline in cases.py.

What a worker delivers is compared with what this process computes, which is quicker than asking the worker again.
"""

import json

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from calls import DEADLINE, Caller, job, pb
from cases import CASES, write_files
from feedline.pipeline.serialize import SerializedPipeline
from feedline.pipeline.steps import Step
from feedline_server.sources.registry import SOURCES
from streams import batches, check_resume, joined, samples, saved

each_case = pytest.mark.parametrize("name", CASES)
# In this process, each stream of these has a snapshot of its own, so their states would differ in its id.
LISTED_BY_CODE = {"dataset", "generator", "generator with a length", "filter", "steps after a mix", "flat_map"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("cases"))
    return folder


@pytest.fixture(scope="module")
def make(folder):
    return lambda name, size: CASES[name].batched(CASES[name].samples(folder), size)


def test_every_source_and_step_has_a_case(make):
    # `feedline check` and `feedline bench` add a step of their own, which no user writes.
    steps = {step for step in Step.__subclasses__() if step.kind != "inspect"}
    assert {step.kind for step in steps} >= {"shuffle", "map", "batch"}
    pipelines = [make(name, 2) for name in CASES]
    assert {type(pipeline._source) for pipeline in pipelines} == set(SOURCES)
    assert {type(step) for pipeline in pipelines for step in pipeline._steps} >= steps


@each_case
def test_epochs_are_complete_and_differ_and_are_reproducible(client, here, make, name):
    case, stream = CASES[name], client.stream(make(name, 5))
    first, second = batches(stream), batches(stream)
    assert len(first) == len(second) == len(stream)
    assert case.is_grouped or len(stream) == -(-case.length // 5)
    rows = [row for batch in first for row in batch]
    assert len(rows) == case.length
    assert case.repeats or len(set(rows)) == case.length
    assert first != second
    assert batches(here.stream(make(name, 5), epochs=2)) == first + second


@each_case
def test_the_declared_schema_is_the_delivered_one(worker, client, make, name):
    stream, shipment = client.stream(make(name, 5)), SerializedPipeline(make(name, 5), None)
    # The client reads batches by the declared schema, so only the protocol shows the one that the worker sends.
    with Caller(worker) as caller:
        steps = json.loads(shipment.steps)
        call = caller.stub.Open(pb.OpenRequest(job=job("", steps), source=shipment.source), timeout=DEADLINE)
        opened = next(reply.opened for reply in call if reply.HasField("opened"))
        declared = pa.ipc.read_schema(pa.py_buffer(opened.schema))
        assert caller.fetch(opened.snapshot, steps, rows=1 if CASES[name].is_grouped else 5).schema.equals(
            declared, check_metadata=True
        )
    for batch in stream.arrow():
        batch.validate(full=True)
    for batch in stream:
        assert list(batch) == stream.schema.names
        for field in stream.schema:
            array, kind = batch[field.name], field.type
            if isinstance(array, list):
                array = np.asarray(array[0], object if isinstance(array[0], str) else None)[None]
            # An array that varies along several axes is a struct of its values and its shape.
            kind = kind["data"].type if pa.types.is_struct(kind) else kind
            while hasattr(kind, "value_type"):
                kind = kind.value_type
            assert array.flags.writeable and array.flags.aligned
            if array.dtype.hasobject and isinstance(array.flat[0], np.ndarray):
                array = array.flat[0]
            assert array.dtype == kind.to_pandas_dtype()
            if isinstance(field.type, pa.FixedShapeTensorType):
                assert list(array.shape[1:]) == field.type.shape


@each_case
def test_a_rank_resumes_after_any_number_of_batches(client, here, make, name):
    # The test of world sizes resumes the other cases on a worker.
    reader = client if name in LISTED_BY_CODE or CASES[name].sees_batches else here
    check_resume(lambda: reader.stream(make(name, 5), rank=1, world_size=2))


@pytest.mark.parametrize("view", ["torch", "tensorflow"])
@pytest.mark.parametrize("name", ["audio_folder", "cached features", "video_folder", "video with sound"])
def test_a_framework_gets_the_same_sounds_and_clips_and_resumes_in_them(client, here, make, name, view):
    stream, resumed = (client.stream(make(name, 5), epochs=2) for _ in range(2))
    expected = batches(here.stream(make(name, 5), epochs=2))
    assert batches(getattr(stream, view)()) == expected
    resumed.load_state_dict(saved(stream, steps=3))
    assert batches(getattr(resumed, view)()) == expected[3:]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.sees_batches])
def test_the_order_is_the_same_for_any_world_size_and_a_state_loads_on_another(client, here, make, name):
    whole, small, large = (4, 4, 4) if CASES[name].is_grouped else (32, 2, 8)
    expected = samples(here.stream(make(name, whole), epochs=2))
    ranks = [client.stream(make(name, small), rank=rank, world_size=2) for rank in range(2)]
    before = [row for stream in ranks for row in samples(stream, 1)]
    assert saved(ranks[0]) == saved(ranks[1])
    others = [client.stream(make(name, large), rank=rank, world_size=3) for rank in range(3)]
    for stream in others:
        stream.load_state_dict(saved(ranks[0]))
    assert before + joined(others) + joined(others) == expected


def test_a_new_worker_continues_where_the_only_one_was_killed(here, make, folder, serve):
    fleet = [serve(folder, "--allow-module", "user_code", faults=True, wait=False) for _ in range(2)]
    live = [fleet[0].wait_until_ready().address]
    with fl.connect(lambda: live) as frail:
        streams = {name: frail.stream(make(name, 4), epochs=None) for name in CASES}
        passes = {name: iter(stream) for name, stream in streams.items()}
        read = {name: batches(passes[name], 2) for name in CASES}
        fleet[0].kill()
        live[0] = fleet[1].wait_until_ready().address
        for name, stream in streams.items():
            while stream.stats()["workers"].get(live[0], {}).get("batches", 0) < 5:
                read[name] += batches(passes[name], 1)
            stream.close()
            assert read[name] == batches(here.stream(make(name, 4), epochs=None), len(read[name])), name
