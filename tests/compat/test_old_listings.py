"""A state that a release saved resumes to its samples, even though today's Feedline chooses other files of the folder.

The release's own client and worker give the states and the expected batches. Today's workers lack its snapshots.
"""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.cli.bench_report import measure
from feedline_server.cli.check_report import examine
from harness import SUPPORT, Worker
from resume_folders import pipelines, rest, resume, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_lines(path, numbers, compression=None, **more):
    lines = (json.dumps({"n": n, "ids": [n, n + 1, n + 2], **more}) + "\n" for n in numbers)
    with pa.output_stream(path, compression) as file:
        file.write("".join(lines).encode())


def write_delta_table(folder):
    """Write a table whose second commit replaces the file of the first."""
    (folder / "_delta_log").mkdir(parents=True)
    for name, start in (("old.parquet", 0), ("new.parquet", 50)):
        pq.write_table(pa.table({"n": range(start, start + 8)}), folder / name)

    def add(name):
        size = (folder / name).stat().st_size
        return {"add": {"path": name, "partitionValues": {}, "size": size, "modificationTime": 0, "dataChange": True}}

    commits = [
        [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}, add("old.parquet")],
        [{"remove": {"path": "old.parquet", "dataChange": True}}, add("new.parquet")],
    ]
    for version, actions in enumerate(commits):
        (folder / f"_delta_log/{version:020}.json").write_text("".join(json.dumps(each) + "\n" for each in actions))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    (root / "zstd").mkdir(), (root / "texts").mkdir()
    write_lines(root / "zstd/b.jsonl.gz", range(12), "gzip")
    write_lines(root / "zstd/a.jsonl.zst", range(100, 112), "zstd", added=1.5)
    pq.write_to_dataset(pa.table({"n": range(12), "year": [2020, 2021] * 6}), root / "hive", partition_cols=["year"])
    (root / "texts/lines.txt").write_text("".join(f"line {n}\n" for n in range(9)))
    (root / "texts/LICENSE.txt").write_text("Permission is granted\nto anyone.\n")
    write_delta_table(root / "delta")
    return root


def run_released_client(release, worker, *arguments):
    command = [sys.executable, "-P", SUPPORT / "resume_folders.py", worker.address, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | release.then))


@pytest.fixture(scope="module")
def released_worker(release, data):
    with Worker(data, env=release.then) as worker:
        assert worker.status().kernel == "off"
        yield worker


@pytest.fixture(scope="module")
def saved(release, released_worker):
    return run_released_client(release, released_worker)


@pytest.fixture(scope="module")
def client(data):
    with Worker(data) as worker, fl.connect(worker.address) as client:
        yield client


@pytest.mark.parametrize("name", pipelines())
def test_a_released_state_resumes_to_its_samples(client, saved, name):
    assert resume(client.stream(pipelines()[name]), saved[name]["state"]) == saved[name]["rest"]


def test_it_resumes_on_a_copy_and_again_from_a_new_state(saved, data, worker, serve, tmp_path):
    fleet = [serve(data, wait=False) for _ in range(2)]
    copied, states = pipelines(shutil.copytree(data, tmp_path / "copy")), {}
    with fl.connect(worker.address) as client:
        for name, pipeline in copied.items():
            (stream := client.stream(pipeline)).load_state_dict(saved[name]["state"])
            states[name] = save(stream)
            assert states[name]["rest"] == saved[name]["rest"][1:]
    with fl.connect([each.wait_until_ready().address for each in fleet]) as client:
        for name, pipeline in pipelines().items():
            assert resume(client.stream(pipeline), states[name]["state"]) == saved[name]["rest"][1:]


def test_a_released_client_resumes_on_todays_worker(release, saved, data, serve):
    # That client refuses a snapshot whose columns are not those of the source, as the zstd part's are not.
    states = {name: saved[name] for name in ("hive", "sidecar", "delta", "pack")}
    resumed = run_released_client(release, serve(data), json.dumps(states))
    assert resumed == {name: saved[name]["rest"] for name in states}


def test_the_old_choice_is_announced_once_and_no_new_stream_joins_it(client, saved):
    pipeline, state = pipelines()["zstd"], saved["zstd"]["state"]
    resumed = client.stream(pipeline)
    with warnings.catch_warnings(record=True, action="always") as caught:
        resumed.load_state_dict(state)
        resumed.load_state_dict(state)
        rest(resumed)
    (message,) = (str(each.message) for each in caught)
    assert "old choice of files" in message and "12 samples" in message and "'added' is absent" in message
    assert resumed.schema.names == ["n", "ids", "ids_length"]
    for fresh in (pipeline, fl.mix([fl.jsonl("./zstd")]).batch(3)):
        assert sorted(n for batch in rest(client.stream(fresh)) for n in batch["n"]) == [*range(12), *range(100, 112)]


def test_a_column_that_the_old_files_lack_is_named_with_what_to_do(client, saved):
    pipeline, state = pipelines()["zstd"], saved["zstd"]["state"]
    with pytest.raises(fl.PipelineError, match=r"no column 'added'.* the columns that the state was saved with"):
        client.stream(pipeline, columns=["n", "added"]).load_state_dict(state)
    assert resume(client.stream(pipeline, columns=["n", "ids", "ids_length"]), state) == saved["zstd"]["rest"]


def test_a_state_of_other_files_is_still_refused(saved, data, worker, tmp_path):
    shutil.copytree(data / "zstd", tmp_path / "zstd")
    write_lines(tmp_path / "zstd/b.jsonl.gz", range(13), "gzip")
    with fl.connect(worker.address) as client, pytest.raises(fl.PipelineError, match="No worker has kept"):
        client.stream(pipelines(tmp_path)["zstd"]).load_state_dict(saved["zstd"]["state"])


def test_bench_works_with_a_released_worker(released_worker, data):
    (data / "a.jsonl").write_text('{"a": 1}\n' * 64)
    with fl.connect(released_worker.address) as client:
        costs = measure(client, fl.jsonl("a.jsonl").batch(8), None, seconds=0.2)
    assert costs.stages["read"] > 0


def test_check_works_with_a_released_worker(released_worker, data):
    (data / "a.jsonl").write_text('{"a": 1}\n{"a": \n')
    (data / "b.jsonl").write_text('{"a": 1}\n')
    with fl.connect(released_worker.address) as client:
        assert examine(client, fl.jsonl("b.jsonl").batch(1), None)["samples"] == 1
        (bad,) = examine(client, fl.jsonl("*.jsonl").batch(1), None)["bad"]
    assert "a.jsonl" in bad["sample"]
