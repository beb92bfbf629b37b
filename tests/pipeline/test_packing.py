"""Packing several columns, and packing whole sequences by best fit."""

import hashlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline_server.order.best_fit import best_fit, run_length
from reading import arrays, lists


@pytest.fixture(scope="module")
def client():
    with fl.local(processes=0) as client:
        yield client


def numbered(lengths):
    """A column in which all values of a sequence are its number, from 1."""
    values = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)


@given(st.lists(st.integers(0, 14), min_size=1, max_size=40), st.integers(1, 12))
def test_best_fit_is_what_the_stored_formats_describe(sizes, length):
    rows = []
    for sequence in sorted(filter(sizes.__getitem__, range(len(sizes))), key=lambda each: -min(sizes[each], length)):
        used = [sum(min(sizes[each], length) for each in row) for row in rows]
        fitting = [n for n in range(len(rows)) if used[n] + min(sizes[sequence], length) <= length]
        # The row that was added to last is at the end of the list.
        rows.append([*(rows.pop(max(fitting, key=lambda n: (used[n], n))) if fitting else []), sequence])
    sequences, starts = best_fit(np.array(sizes), length)
    assert [sequences[a:b].tolist() for a, b in itertools.pairwise(starts)] == sorted(map(sorted, rows))


@pytest.mark.parametrize(("median", "sigma", "length"), [(400, 1, 2048), (150, 0.6, 1024), (30, 0.8, 32768)])
def test_best_fit_fills_the_rows(median, sigma, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), sigma, run_length(length)).astype(int).clip(1, length)
    assert sizes.sum() / (len(best_fit(sizes, length)[1]) - 1) / length > 0.99


def test_whole_sequences_are_packed_alike_and_padded(client):
    ids = [[1, 2], [3, 4, 5, 6], [], [7, 8, 9], [10, 11, 12, 13, 14, 15, 16]]
    columns = {"ids": ids, "labels": [[-id for id in row] for row in ids], "w": [[0.5] * len(row) for row in ids]}
    packed = fl.arrays(columns).pack(["ids", "labels", "w"], 5, split=False, pad={"ids": 99})
    with pytest.warns(UserWarning, match="truncates 1 of 5 sequences to its length of 5"):
        found = lists(client, packed)
    assert found == {
        "ids": [[1, 2, 7, 8, 9], [3, 4, 5, 6, 99], [10, 11, 12, 13, 14]],
        "labels": [[-1, -2, -7, -8, -9], [-3, -4, -5, -6, -100], [-10, -11, -12, -13, -14]],
        "w": [[0.5] * 5, [0.5] * 4 + [0], [0.5] * 5],
        "ids_segment": [[1, 1, 2, 2, 2], [1, 1, 1, 1, 0], [1] * 5],
        "ids_position": [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0], [0, 1, 2, 3, 4]],
    }


def test_separators_go_into_every_column(client):
    source = fl.arrays({"x": [[1, 2], [3, 4, 5]], "labels": [[6, 7], [8, 9, 10]], "mask": [[1, 1], [0, 1, 1]]})
    options = {"separator": 50, "pad": {"mask": 0}}
    cut = lists(client, source.pack(["x", "labels", "mask"], 3, **options))
    assert [cut[name] for name in ("x", "labels", "mask", "x_segment")] == [
        [[1, 2, 50], [3, 4, 5]],
        [[6, 7, 50], [8, 9, 10]],
        [[1, 1, 0], [0, 1, 1]],
        [[1, 1, 1], [1, 1, 1]],
    ]
    whole = lists(client, source.select([1, 0]).pack(["x", "labels", "mask"], 8, split=False, **options))
    assert (whole["x"], whole["labels"]) == ([[3, 4, 5, 50, 1, 2, 50, 0]], [[8, 9, 10, 50, 6, 7, 50, -100]])


def test_several_runs_hold_every_sequence_once_in_a_pinned_order(client, tmp_path):
    lengths = 1 + np.arange(run_length(64) + 1500) ** 2 % 23
    pq.write_table(pa.table({"x": numbered(lengths)}), tmp_path / "x.parquet", row_group_size=4000)
    packed = fl.parquet(tmp_path / "x.parquet").pack("x", 64, split=False)
    rows = arrays(client, packed, ["x"])["x"]
    assert np.bincount(rows.ravel())[1:].tolist() == lengths.tolist()
    assert sum(len(set(row) - {0}) for row in rows.tolist()) == len(lengths)
    assert [run_length(length) for length in (1, 4096, 5000, 2**24)] == [2**14, 2**14, 20_000, 2**20]
    assert (len(rows), hashlib.sha256(rows.tobytes()).hexdigest()[:16]) == (2516, "410e3203d3714806")
    state = client.stream(packed.shuffle(window=64).batch(8)).state_dict()
    assert state["order"].startswith("pack('x', 64, separator=None, split=False), shuffle(")
    in_memory = fl.arrays({"x": numbered(lengths)}).pack("x", 64, split=False).batch(8)
    assert client.stream(in_memory).state_dict()["fingerprint"] == "fbd4b5f00c9e4094ab5a893587a06d29"
    with pytest.raises(fl.PipelineError, match=r"other data|order"):
        client.stream(fl.parquet(tmp_path / "x.parquet").pack("x", 64).batch(8)).load_state_dict(state)


@pytest.mark.skipif(pa.__version__ != "25.0.1", reason="the fingerprint covers the bytes that pyarrow writes")
def test_the_fingerprint_of_a_packed_file_is_pinned(client, tmp_path):
    lengths = 1 + np.arange(run_length(64) + 1500) ** 2 % 23
    pq.write_table(pa.table({"x": numbered(lengths)}), tmp_path / "x.parquet", row_group_size=4000)
    packed = fl.parquet(tmp_path / "x.parquet").pack("x", 64, split=False).shuffle(window=64).batch(8)
    assert client.stream(packed).state_dict()["fingerprint"] == "f10a01e3e56b7b16bed27f96a767ddea"


@pytest.mark.parametrize("spelling", ["np.str_('x')", "<Column.TOKENS: 'x'>"])
def test_a_state_loads_in_which_the_first_release_spelled_the_column_with_its_class(client, spelling):
    stream = client.stream(fl.arrays({"x": [[1, 2, 3], [4, 5, 6]]}).pack("x", 2).batch(1), columns="x")
    order = f"pack({spelling}, 2, separator=None), sequential"
    state = stream.state_dict() | {"consumed": 1, "order": order}
    with pytest.raises(fl.PipelineError, match="saved in the order"):
        stream.load_state_dict(state | {"order": order.replace("'x'", "'y'")})
    stream.load_state_dict(state)
    assert [batch.tolist() for batch in stream] == [[[3, 4]], [[5, 6]]]


def test_such_a_state_of_a_mix_loads_after_the_edit_that_the_manual_gives(client):
    stream = client.stream(fl.mix([fl.arrays({"x": [[1, 2, 3], [4, 5, 6]]}).pack("x", 2)]).batch(1), columns="x")
    # The first release wrote this for the column `<Column.TOKENS: 'x'>`.
    state = stream.state_dict() | {"consumed": 1, "order": "mix(seed=0, weights and inner orders 09d3e007), sequential"}
    whole = [batch.tolist() for batch in stream]
    with pytest.raises(fl.PipelineError, match="saved in the order"):
        stream.load_state_dict(state)
    state["order"] = stream.state_dict()["order"]
    stream.load_state_dict(state)
    assert [batch.tolist() for batch in stream] == whole[1:]


def test_columns_of_unequal_lengths_are_a_bad_sample(client):
    packed = fl.arrays({"x": [[1], [2, 3]], "y": [[1], [2]]}).pack(["x", "y"], 3, split=False)
    with pytest.raises(fl.SampleError, match=r"arrays\(\)\[1\], and that has 1 values in 'y', but 2 in 'x'"):
        lists(client, packed)


SOURCE = fl.arrays({"x": np.ones((2, 3), np.uint8), "x_segment": np.ones((2, 3))})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SOURCE.pack([], 4), "a list of names"),
        (lambda: SOURCE.pack(["x", "x"], 4), "differ from each other"),
        (lambda: SOURCE.pack(["x", "y"], 4), "there is no column 'y'"),
        (lambda: SOURCE.pack(["x", "x_segment"], 4), "adds the column 'x_segment'"),
        (lambda: SOURCE.pack("x", 4, split="no"), "True or False"),
        (lambda: SOURCE.pack("x", 4, pad=[0]), "a dict like"),
        (lambda: SOURCE.pack("x", 4, pad={"y": 0}), "names 'y'"),
        (lambda: SOURCE.pack("x", 4, pad={"x": "0"}), "a number"),
        (lambda: SOURCE.pack("x", 4, split=False, pad={"x": -100}), r"pad=-100\) does not fit the column 'x'"),
        (lambda: SOURCE.shuffle().pack("x", 4, split=False), r"^pack\(\) takes samples in the source's order"),
        (lambda: fl.arrays({"x": [[1], []]}).select([1]).pack("x", 4, split=False), "nothing to pack"),
    ],
)
def test_mistakes(client, make, message):
    with pytest.raises(fl.PipelineError, match=message):
        lists(client, make())
