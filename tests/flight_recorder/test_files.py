"""Which files are taken for dumps, and how bad ones are refused."""

import contextlib
import json
import os
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commtrace
from commtrace.errors import CommtraceError
from commtrace.tables.flight_recorder import dump, plain_pickle
from commtrace.tables.reader import read
from tests.flight_recorder.written import Job, examined, verdict
from tests.support.ranks import command

ABSENT = [("never_arrived", [2])]


def hung(size=4):
    return Job(size).call(range(size)).call(set(range(size)) - {2}, done=False)


def refusal(path):
    with pytest.raises(CommtraceError) as caught:
        read(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "comm_lib_trace_rank_{}",
        "_dump_{}.json",
        "job7.rank{}.try2.pkl",
        "v2{}",
        "t20250102{}",
        "{:03}_of_12",
    ],
)
def test_any_prefix_gives_the_ranks(tmp_path, name):
    hung(12).write(tmp_path, name)
    (tmp_path / "config.json").write_text('{"version": "1", "steps": 3}')
    (tmp_path / "log_0.txt").write_text("step 1")
    (tmp_path / "scaler_0.pkl").write_bytes(pickle.dumps({"scale": 2}))
    assert read(tmp_path).ranks["rank"].to_list() == list(range(12))
    assert verdict(tmp_path) == ABSENT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved(tmp_path, encoding):
    job = hung()
    for rank in range(4):
        (tmp_path / f"t{rank}.json").write_text(
            json.dumps(job.dump(rank), indent=2), encoding, newline="\r\n"
        )
    assert verdict(tmp_path) == ABSENT


def test_one_file_has_the_rank_in_its_name_or_says_that_it_has_none(tmp_path):
    hung().write(tmp_path)
    assert read(tmp_path / "trace_3").ranks["rank"].to_list() == [3]
    assert "does not give its rank" in read((tmp_path / "trace_3").rename(tmp_path / "dump")).notes[0]


def test_an_empty_file_is_a_missing_rank(tmp_path):
    (hung().write(tmp_path) / "trace_1").write_bytes(b"")
    assert read(tmp_path).notes[:2] == (
        "There is no dump of rank 1.",
        "Skipped 1 empty file, such as trace_1.",
    )
    assert verdict(tmp_path) == ABSENT


def test_dumps_that_do_not_make_one_run_are_refused(tmp_path):
    assert "two dumps of rank 0" in refusal(hung().write(hung().write(tmp_path), "other_{}"))
    for file in tmp_path.glob("other*"):
        file.unlink()
    assert "mixes dumps of 4 ranks and of 6" in refusal(hung(6).write(tmp_path, without=range(4)))
    (tmp_path / "trace_4").rename(tmp_path / "trace_40")
    assert "do not give ranks that belong to their groups" in refusal(tmp_path)


def test_profiler_traces_come_before_dumps(tmp_path):
    trace = {"schemaVersion": 1, "distributedInfo": {"rank": 0, "pg_config": []}, "traceEvents": []}
    (hung().write(tmp_path, "t{}.json") / "a.pt.trace.json").write_text(json.dumps(trace))
    assert read(tmp_path).ranks["path"].to_list() == [str(tmp_path / "a.pt.trace.json")]


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("place", ["alone", "inside", "among good ones"])
def test_a_pickle_never_runs_code(tmp_path, protocol, place):
    folder, marker = tmp_path / "dumps", Marker(tmp_path / "marker")
    folder.mkdir()
    if place == "among good ones":
        hung().write(folder)
    data = pickle.dumps({"entries": [marker]} if place == "inside" else marker, protocol)
    (folder / "trace_1").write_bytes(data)
    message = refusal(folder)
    assert not marker.path.exists()
    assert "trace_1" in message
    assert "asks to run code" in message or (protocol < 2 and "not plain data" in message)
    pickle.loads(data)
    assert marker.path.exists()


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@settings(deadline=None, max_examples=60)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_reads_as_the_standard_library_wrote_it(value, protocol):
    assert plain_pickle.loads(pickle.dumps([value, value], protocol)) == [value, value]


START = b"\x80\x02}X\x07\0\0\0entries"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (START + b"]r\xff\xff\xff\xffK\x01as.", "malformed"),  # a memo of 2**32 places
        (START + b"\x8d" + (2**60).to_bytes(8, "little") + b"abc", "cut off"),
        (START + b"]})" + b"\x85" * 200_000 + b"Nsas.", "malformed"),  # a key that is too deep to hash
        (START + b"]q\0h\0as.", "malformed"),  # a list that holds itself
        (START + b"K\x01s.", "no list of entries"),
        (b'{"entries":' + b"[" * 100_000, "nested too deeply"),
        (b'{"entries": [{"record_id": 1', "nor whole JSON"),
        (b'{"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}', "malformed"),
        (b'{"pg_config": {"0": {"ranks": "range(4)"}}}', "not a list of numbers"),
        (pickle.dumps([1, 2]), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_dump_is_refused(tmp_path, data, cause):
    (tmp_path / "trace_0").write_bytes(data)
    assert cause in refusal(tmp_path)


def test_an_oversized_dump_is_refused(tmp_path, monkeypatch):
    file = hung().write(tmp_path) / "trace_0"
    os.truncate(file, dump.MAX_BYTES + 1)
    assert "the limit is 64 MiB" in refusal(file)

    monkeypatch.setattr(dump, "MAX_VALUES", 10_000)
    job = Job(1)
    frames = [{"name": "f", "filename": "a.py", "line": 1}] * 1000
    for _ in range(11):
        job.call([0], frames=frames)
    assert "more than 10,000 frames" in refusal(job.write(tmp_path) / "trace_0")

    monkeypatch.setattr(plain_pickle, "MAX_OPCODES", 100)
    assert "more than 100 pickle opcodes" in refusal(file)
    assert "more than 100 values" in refusal(job.write(tmp_path, "t{}.json") / "t0.json")


@pytest.mark.parametrize("name", ["t{}", "t{}.json"])
def test_damage_anywhere_gives_an_answer_or_a_refusal(tmp_path, name):
    job = hung().call([0], ("send", 1), done=False)
    file, chance = job.write(tmp_path, name) / name.format(0), random.Random(0)
    whole = file.read_bytes()
    for length in range(1, len(whole), 97):
        file.write_bytes(whole[:length])
        assert file.name in refusal(tmp_path)
    for _ in range(20):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice([*b"0189-", chance.randrange(256)])
        file.write_bytes(damaged)
        with contextlib.suppress(CommtraceError):
            assert examined(tmp_path)[0].ranks.height == 4


def test_every_command_works_without_torch(tmp_path):
    dumps = tmp_path / "dumps"
    dumps.mkdir()
    hung().write(dumps)
    script = (
        "import sys; sys.modules['torch'] = None; from commtrace.cli import main; "
        "print([main([word, 'dumps', *rest]) for word, *rest in "
        "(['diagnose'], ['report', '--all', '--html', 'a.html'], ['export', '-o', 'a.json'])])"
    )
    result = command("-c", script, cwd=tmp_path, COMMTRACE_TRACEBACK="1")
    assert result.stdout.splitlines()[-1] == "[1, 0, 0]", result.stderr
    assert "at fault: rank 2" in result.stdout
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    assert sum("all_reduce" in event.get("name", "") and event["ph"] in "XBb" for event in events) >= 7
    assert commtrace.load(dumps).collectives.height == 7
