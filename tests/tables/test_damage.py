"""Paths that hold no run, and journals that are cut short, damaged or still being written."""

import os
import random
import re
import struct
import tracemalloc

import numpy as np
import pytest

from commtrace import CommtraceError, load
from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter

CHUNK = 4096
RECORDS_A_CHUNK = 39
ROUNDS = 100


def plain_journal(folder, count, rank=0, world_size=1, **options):
    """The definitions come first, and then only collectives."""
    journal = JournalWriter(folder, rank, world_size, chunk_size=CHUNK, **options)
    site = journal.site("all_reduce", group=journal.group("0", range(world_size)))
    journal.collectives(site=site, issue_ns=T0 + 1 + np.arange(count), in_numel=np.arange(count))
    return journal


def rich_journal(folder, **options):
    journal = JournalWriter(folder, 0, 2, chunk_size=CHUNK, **options)
    site = journal.site("all_to_all", group=journal.group("0", [0, 1]))
    gather = journal.layout("[S(0)]", "[R]", mesh_shape=[2])
    for number in range(60):
        time, context = T0 + 10 * number + 1, journal.context(module=f"m{number}", stack=[f"a.py:{number}"])
        extras = {"in_splits": [1, number], "in_out_bytes": [3, 4], "error": "x" * number, "status": "failed"}
        journal.collective(site=site, context=context, issue_ns=time, in_numel=number, **extras)
        journal.redistribution(layout=gather, context=context, start_ns=time, shape=[2] * (number % 9))
        journal.step(number, time, time + 9)
    journal.stacks(T0 + 5, [(1, "a.py", 2, "f")] * 400)
    return journal.close()


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def refusal(path):
    with pytest.raises(CommtraceError) as caught:
        read(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_paths_that_hold_no_run_are_refused_with_the_cause(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing")
    assert "it is empty" in refusal(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    assert "holds no commtrace journals" in refusal(tmp_path)
    assert "neither a commtrace journal nor" in refusal(tmp_path / "notes.txt")
    os.mkfifo(tmp_path / "pipe")
    assert "regular file" in refusal(tmp_path / "pipe")
    plain_journal(tmp_path / "inner", 1).close()
    assert f"did you mean {tmp_path / 'inner'}?" in refusal(tmp_path)


@pytest.mark.parametrize(("version", "cause"), [(3, "too new"), (0, "too old")])
def test_another_format_is_refused_naming_both_versions(tmp_path, version, cause):
    message = refusal(plain_journal(tmp_path, 1, version=version).close())
    assert re.search(f"{cause}: it has journal format {version}, and commtrace .* reads format [12]", message)


def test_a_newer_journal_among_good_ones_is_an_error(tmp_path):
    plain_journal(tmp_path, 1, 0, 2).close()
    plain_journal(tmp_path, 1, 1, 2, version=3).close()
    assert "too new" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: os.truncate(path, 700), "ends inside its header"),
        (lambda path: overwrite(path, 0, b"junk"), "not a commtrace journal"),
        (lambda path: overwrite(path, 12, b"\x01"), "damaged header"),
        (lambda path: overwrite(path, 12, struct.pack("<I", 1 << 31)), "damaged header"),
        (lambda path: overwrite(path, 1024, b"[" * 3000), "damaged header"),
    ],
)
def test_one_unreadable_journal_is_noted_and_the_rest_are_read(tmp_path, spoil, cause):
    paths = [plain_journal(tmp_path, 5, rank, 2).close() for rank in range(2)]
    spoil(paths[1])
    tables = read(tmp_path)
    assert tables.collectives["rank"].to_list() == [0] * 5
    assert "no journal of rank 1" in tables.notes[0]
    assert cause in tables.notes[1]
    assert cause in refusal(paths[1])
    with pytest.warns(UserWarning, match="lost to damage"):
        load(tmp_path)


def test_a_journal_that_ends_in_zeros_counts_what_it_lost(tmp_path):
    path = plain_journal(tmp_path, 10 * RECORDS_A_CHUNK).close()
    overwrite(path, path.stat().st_size - 4 * CHUNK, bytes(4 * CHUNK))
    tables = read(path)
    assert tables.collectives.height == 6 * RECORDS_A_CHUNK
    assert tables.ranks["lost_collectives"].item() == 4 * RECORDS_A_CHUNK


@pytest.mark.parametrize("too_long", [False, True])
def test_the_limit_is_on_one_value_and_not_on_all_together(tmp_path, monkeypatch, too_long):
    monkeypatch.setattr(layout, "MAX_VALUE_SIZE", 1 << 20)
    journal = plain_journal(tmp_path, 1)
    for letter in "abc":
        journal.note(letter * (2 << 20 if too_long else 1 << 19))
    path = journal.close()
    if too_long:
        assert "a value of more than 1 MiB" in refusal(path)
    else:
        assert [len(note) for note in read(path).notes] == [1 << 19] * 3


@pytest.mark.parametrize("whole", [0, 1, 38, 39, 40, 99])
@pytest.mark.parametrize("rest", [0, 50])
def test_a_truncated_journal_yields_its_whole_records_and_counts_the_rest(tmp_path, whole, rest):
    path = plain_journal(tmp_path, 100).close()
    chunks, records = divmod(whole, RECORDS_A_CHUNK)
    os.truncate(path, (2 + chunks) * CHUNK + 32 + 104 * records + rest)
    tables = read(path)
    assert tables.collectives["in_numel"].to_list() == list(range(whole))
    assert tables.ranks["lost_collectives"].item() == 100 - whole
    assert f"{path} (rank 0) is truncated: it lost {100 - whole} collective" in tables.notes[0]


def test_a_journal_that_lost_only_unused_space_is_still_called_truncated(tmp_path):
    path = plain_journal(tmp_path, 5).close()
    os.truncate(path, path.stat().st_size - 1)
    tables = read(path)
    assert tables.collectives.height == 5
    assert f"{path} (rank 0) is truncated: every record was read" in tables.notes[0]


def test_damage_costs_only_the_records_that_it_touches(tmp_path):
    path = plain_journal(tmp_path, 100).close()
    overwrite(path, 2 * CHUNK + 32 + 3 * 104, b"\xff" * 104)
    overwrite(path, 3 * CHUNK, b"\xff" * 32)
    tables = read(path)
    assert tables.collectives["id"].to_list() == [0, 1, 2, *range(4, 39), *range(78, 100)]
    assert "is damaged: it lost 40 collectives" in tables.notes[0]


def test_every_truncation_gives_a_prefix_of_the_records(tmp_path):
    path = rich_journal(tmp_path)
    times = read(path).collectives["issue_ns"].to_list()
    for size in range(path.stat().st_size - CHUNK, CHUNK, -997):
        os.truncate(path, size)
        tables = read(path)
        assert tables.collectives["issue_ns"].to_list() == times[: tables.collectives.height]
        assert tables.collectives.height + tables.ranks["lost_collectives"].item() == len(times)
        assert "truncated" in tables.notes[0]


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 3, 30])):
        # Headers steer the reader, so they get most of the blows.
        chunk = draw.randrange(len(data) // CHUNK) * CHUNK
        offset = draw.choice(
            [draw.randrange(8, 280), chunk + draw.randrange(64), chunk + draw.randrange(CHUNK)]
        )
        extreme = struct.pack("<q", draw.choice([0, -1, 1 << 24, 2**31 - 1, 1 << 60, 2**63 - 1, -(2**63)]))
        if draw.random() < 0.5:
            data[offset] ^= 1 << draw.randrange(8)
        else:
            blow = draw.choice([extreme, extreme[:4], draw.randbytes(draw.randrange(1, 300))])
            data[offset // 4 * 4 : offset // 4 * 4 + len(blow)] = blow
    return data[: draw.randrange(len(data))] if draw.random() < 0.1 else data


@pytest.mark.parametrize("state", ["closed", "open"])
def test_damaged_bytes_give_an_error_or_whole_records_in_little_memory(tmp_path, state):
    path = rich_journal(tmp_path, state=state)
    data, draw, readable = path.read_bytes(), random.Random(state), 0
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            path.write_bytes(damaged(data, draw))
            try:
                tables = read(tmp_path)
            except CommtraceError:
                continue
            readable += 1
            table = tables.collectives
            assert table.schema == schema.COLLECTIVES
            assert table["id"].is_sorted()
            assert table["id"].is_unique().all()
            assert not any(table.select("op", "issue_ns", "status", "cause", "step").null_count().row(0))
            assert schema.public(tables.redistributions).height <= 60 + CHUNK // 88
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert readable > 50


def interfering(monkeypatch, offset, action):
    """Runs `action` once, just after the reader's first read at `offset`."""
    pread, pending = os.pread, [action]

    def reading(descriptor, size, at):
        data = pread(descriptor, size, at)
        if at == offset and pending:
            return pending.pop()(data) or data
        return data

    monkeypatch.setattr(os, "pread", reading)


def test_a_chunk_reused_while_it_is_copied_is_left_out_and_is_not_damage(tmp_path, monkeypatch):
    path = plain_journal(tmp_path, 100, state="open").close()

    def reuse(_):
        overwrite(path, 2 * CHUNK, struct.pack("<IIQQ", 1, 0, 99, 117))
        overwrite(path, 216, struct.pack("<Q", RECORDS_A_CHUNK))

    interfering(monkeypatch, 2 * CHUNK + 32, reuse)
    tables = read(path)
    assert tables.collectives["id"].to_list() == list(range(39, 100))
    assert tables.ranks.select("dropped_collectives", "lost_collectives").row(0) == (39, 0)


def test_a_record_finished_while_it_is_copied_has_its_end_time(tmp_path, monkeypatch):
    path = plain_journal(tmp_path, 1, state="open").close()
    interfering(monkeypatch, 2 * CHUNK + 32, lambda record: record[:16] + bytes(8) + record[24:])
    assert read(path).collectives.select("status", "done_ns").row(0) == ("done", UNIX_T0 + 1)


def test_journals_may_grow_or_vanish_after_the_folder_is_listed(tmp_path):
    journals = [plain_journal(tmp_path, 5, rank, 3, state="open") for rank in range(3)]
    paths = [journal.close() for journal in journals]

    def meddle(done, total):
        if done == 1:
            journals[1].collectives(site=1, issue_ns=T0 + 10 + np.arange(5000))
            journals[1].close()
            paths[2].unlink()

    tables = read(tmp_path, progress=meddle)
    assert tables.collectives["id"].to_list() == [*range(5), *range(5005)]
    assert any(str(paths[2]) in note for note in tables.notes)
