"""`export --with-profile`, as Perfetto's engine reads it."""

import pytest

from commtrace.cli import main
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter
from tests.support.perfetto import imported
from tests.tables.traces import Trace, metadata

TIMES = [1000, 2300, 3100, 4900, 5500]  # microseconds
STEP_ENDS = [0, 4000, 7000]


def write_rank(folder, rank, *, host_skew_ns=0, profiler_error_ns=0):
    """The profiler sees all calls but the first."""
    unix_start = UNIX_T0 + host_skew_ns
    options = {"unix_start_ns": unix_start, "clock": str(rank), "end_ns": T0 + 7_000_000}
    trace = Trace(rank, baseTimeNanoseconds=unix_start + profiler_error_ns)
    with JournalWriter(folder / "run", rank, 2, **options) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0, 1]))
        for time in TIMES:
            at, step = T0 + 1000 * time, int(time > STEP_ENDS[1])
            layout = journal.layout("[P]", "[R]")
            cause = journal.redistribution(layout=layout, start_ns=at - 5000, end_ns=at + 60_000, step=step)
            times = {"issue_ns": at + 2000, "done_ns": at + 50_000}
            journal.collective(site=site, in_numel=4, redistribution_id=cause, step=step, **times)
            if time != TIMES[0]:
                trace.span("aten::mm", time - 20, 100)
                trace.nccl("allreduce_", time, metadata("allreduce", 4), (time + 20, 30))
        for step in range(2):
            journal.step(step, T0 + 1000 * STEP_ENDS[step], T0 + 1000 * STEP_ENDS[step + 1])
    return trace.write(folder / "profile" / f"{rank}.json")


def export(folder, output, *options):
    profile = ["--with-profile", str(folder / "profile")]
    return main(["export", str(folder / "run"), *profile, "-o", str(folder / output), *options])


@pytest.mark.parametrize("output", ["out.pftrace", "out.json"])
def test_our_calls_begin_inside_the_profilers_operators_on_skewed_hosts(tmp_path, output):
    write_rank(tmp_path, 0)
    write_rank(tmp_path, 1, host_skew_ns=3 * 10**9, profiler_error_ns=-1_200_000)
    assert export(tmp_path, output) == 0
    slices, _, _ = imported(tmp_path / output)
    for rank in range(2):

        def named(name, rank=rank):
            return [piece for piece in slices if piece["rank"] == rank and piece["name"] == name]

        assert len(named("[P] -> [R]")) == len(TIMES)
        for call, operator in zip(named("all_reduce")[1:], named("c10d::allreduce_"), strict=True):
            assert operator["ts"] <= call["ts"] <= operator["ts"] + operator["dur"]
            assert (operator["parent"]["name"], operator["track"]) == ("aten::mm", "profiler: thread 10")
        kernels = [(piece["track"], piece["dur"]) for piece in named("ncclDevKernel_Generic(args)")]
        assert kernels == [("profiler: device 0, stream 20", 30_000)] * 4


def test_ranks_and_steps_narrow_the_profile_too(tmp_path):
    for rank in range(2):
        write_rank(tmp_path, rank)
    assert export(tmp_path, "out.pftrace", "--ranks", "1", "--steps", "1") == 0
    slices, _, _ = imported(tmp_path / "out.pftrace")
    assert [piece["rank"] for piece in slices if piece["name"] == "aten::mm"] == [1, 1]


def test_a_profile_of_another_run_is_noted_or_refused(tmp_path, capsys):
    write_rank(tmp_path, 0)
    write_rank(tmp_path, 1, profiler_error_ns=3600 * 10**9)
    assert export(tmp_path, "out.json") == 0
    assert "The profile of rank 1 is of another run" in capsys.readouterr().err
    assert export(tmp_path, "out.json", "--ranks", "1") == 2
    assert "was not profiled while this run was traced" in capsys.readouterr().err


def test_the_output_must_be_a_timeline_and_not_one_of_the_profiles(tmp_path):
    profile = write_rank(tmp_path, 0)
    before = profile.read_bytes()
    assert export(tmp_path, "out.csv") == 2
    assert export(tmp_path, profile) == 2
    assert profile.read_bytes() == before
