"""`remate inspect` on traces laid out as the frameworks' profilers write them."""

import json
from pathlib import Path

import pytest

from program import error, output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def event(name, start, duration, tid=1, **rest):
    return {"ph": "X", "name": name, "pid": 1, "tid": tid, "ts": start, "dur": duration, **rest}


def totals(name):
    """In microseconds."""
    figures = json.loads(output(f"inspect {name} --json"))
    top = [(op["name"], op["calls"], round(op["seconds"] * 1e6)) for op in figures["top_ops"]]
    return round(figures["total_seconds"] * 1e6), top


@pytest.mark.parametrize("mark", [{"cat": "cpu_op"}, {"cat": "Op"}, {"args": {"long_name": "a"}}])
def test_ops_count_without_what_is_nested_in_them(mark):
    events = [
        event("session", 0, 5000, cat="Trace"),
        event("mm", 100, 700, **mark),
        event("linear", 100, 900, **mark),
        event("mm", 900, 300, tid="stream 7", **mark),
        {"ph": "M", "name": "process_name", "pid": "Spans"},
    ]
    Path("trace.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    assert totals("trace.json") == (1100, [("mm", 2, 1000), ("linear", 1, 200)])
    table = output("inspect trace.json --top 1")
    assert "total time  1.1 ms" in table
    assert table.endswith("1 ms   83.3%       2  mm\n")


def test_a_bare_list_with_begin_and_end_events():
    edges = [("B", "outer", 0), ("B", "inner", 10), ("E", "", 40), ("E", "", 50), ("E", "", 60)]
    events = [{"ph": edge, "name": name, "ts": time} for edge, name, time in edges]
    Path("trace.json").write_text(json.dumps(events))
    assert totals("trace.json") == (50, [("inner", 1, 30), ("outer", 1, 20)])


def message(*fields):
    """Protobuf's wire format, for numbers and bytes."""

    def varint(number):
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    return b"".join(
        varint(key << 3) + varint(value)
        if isinstance(value, int)
        else varint(key << 3 | 2) + varint(len(value)) + value
        for key, value in fields
    )


def test_tensorflow_profile():
    def plane(name, start_ns, names, events):
        line = [
            (4, message((1, key), (2, at * 10**6), (3, span * 10**6))) for key, at, span in events
        ]
        entries = [(4, message((1, key), (2, message(*each)))) for key, each in names.items()]
        return 1, message((2, name), (3, message((3, start_ns), *line)), *entries)

    on_host = {1: [(2, b"EagerExecute")], 2: [(2, b"dense/MatMul:MatMul"), (4, b"MatMul")]}
    space = message(
        plane(b"/host:CPU", 0, on_host, [(1, 0, 900), (2, 100, 50), (2, 200, 50)]),
        plane(b"/device:GPU:0", 300_000, {1: [(2, b"sgemm")]}, [(1, 0, 400)]),
    )
    Path("host.xplane.pb").write_bytes(space)
    assert totals("host.xplane.pb") == (600, [("sgemm", 1, 400), ("MatMul", 2, 100)])
    Path("host.xplane.pb").write_bytes(space[:-3])
    assert "damaged" in error("inspect host.xplane.pb", 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"traceEvents": []}', "no timed ops"),
        ('{"traceEvents": [{"ph": "X", "ts": 1}]}', "no valid 'dur'"),
        ('{"traceEvents": [{"ph": "X", "ts": "soon", "dur": 1}]}', "no valid 'ts'"),
        ('{"traceEvents": [{"ph": "X", "ts": 1', "not valid JSON: parse error at line 1"),
        ("[" * 1000, "nested"),
    ],
    ids=range(5),
)
def test_a_bad_trace_names_its_fault(text, words):
    Path("trace.json").write_text(text)
    assert error("inspect trace.json", 2).startswith("remate: trace.json: ")
    assert words in error("inspect trace.json", 2)
