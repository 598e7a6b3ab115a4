"""Files as people save them, and files that are too large, too deep or cannot be written."""

import gzip
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from program import error, output, remate
from sample_graphs import chain

NAMES = ["слой", "卷积", "طبقة", "🙂", "é"]


def named_chain():
    graph = chain(10)
    for index, tensor in enumerate(graph["tensors"]):
        tensor["name"] = f"{NAMES[index % len(NAMES)]}{index}"
    return graph


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1])))


SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "floats": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "reversed keys": lambda text: reversed_keys(text).encode(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("graph.json").write_text(json.dumps(named_chain(), indent=1, ensure_ascii=False))
    output("plan graph.json --budget 75% --output plan.json")


@pytest.mark.parametrize("saving", SAVINGS)
def test_each_saving_reads_as_the_clean_form(saving):
    for name in ("graph", "plan"):
        Path(f"{name}.txt").write_bytes(SAVINGS[saving](Path(f"{name}.json").read_text()))
    expected = output("report graph.json plan.json")
    assert "卷积" in expected
    assert output("report graph.txt plan.txt") == expected
    with Path("graph.txt").open() as piped:
        assert output("report - plan.txt", stdin=piped) == expected


def test_a_locale_with_a_decimal_comma_changes_nothing(tmp_path):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de"], check=True)
    german = os.environ | {"LOCPATH": str(tmp_path), "LC_ALL": "de"}
    line = "plan graph.json --budget 9.5kB --time-limit 60.5"
    assert output(line, env=german) == output(line)
    # Unlike the program, Python's users can switch the C library to their locale.
    code = (
        "import locale, remate; locale.setlocale(locale.LC_ALL, '');"
        "assert locale.localeconv()['decimal_point'] == ',';"
        "plan = remate.plan(remate.Graph.load('graph.json'), '75.0%'); plan.save('german.json');"
        "assert remate.Plan.load('plan.json').overhead == plan.overhead > 0"
    )
    subprocess.run([sys.executable, "-c", code], env=german, check=True)
    assert Path("german.json").read_text() == Path("plan.json").read_text()


def limited_to(kind, size):
    def apply():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(kind, (size, size))

    return apply


def test_a_file_that_unpacks_without_end_is_refused_in_bounded_memory():
    Path("bomb.json").write_bytes(gzip.compress(b" " * 2**24) * 1000)
    message = error("inspect bomb.json", 2, preexec_fn=limited_to(resource.RLIMIT_AS, 2**31))
    assert "bomb.json: the content is over the limit of 512.0 MiB" in message


def test_a_write_that_fails_leaves_the_old_file_whole():
    before = Path("plan.json").read_bytes()
    full_disk = limited_to(resource.RLIMIT_FSIZE, 50)
    assert "cannot write" in error("plan graph.json -b min -o plan.json", 2, preexec_fn=full_disk)
    assert Path("plan.json").read_bytes() == before
    assert sorted(os.listdir()) == ["graph.json", "plan.json"]


@pytest.mark.parametrize("solver", ["auto", "chen-sqrt", "chen-greedy", "revolve", "memory"])
def test_a_deep_graph_needs_no_deep_stack(solver):
    Path("deep.json").write_text(json.dumps(chain(20_000)))
    small_stack = limited_to(resource.RLIMIT_STACK, 2**18)
    line = f"plan deep.json -b 50% --solver {solver} --time-limit 1 -o plan.json"
    assert remate(line, preexec_fn=small_stack).returncode == 0
    assert "planned peak" in output("report deep.json plan.json", preexec_fn=small_stack)
