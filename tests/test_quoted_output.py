"""Output that the manual quotes is what commtrace prints."""

import re
import shlex
import shutil

import numpy as np

import commtrace
from commtrace import cli
from commtrace.analysis.problems.liveness import Liveness
from commtrace.report.sections.verdict import verdict
from tests.support.journal_writer import T0, JournalWriter
from tests.support.manual import PAGES, blocks, lines_not_printed
from tests.support.ranks import ROOT, command

# For each page, how many blocks of output it quotes, and the file whose tests check them.
CHECKED = {
    "README": (1, "test_quoted_output.py"),
    "tutorial": (3, "test_quoted_output.py"),
    "stragglers": (1, "test_quoted_output.py"),
    "history": (1, "history/test_week.py"),
    "hangs": (1, "test_quoted_output.py"),
    "watch": (1, "watch/test_watcher.py"),
    "needless-communication": (1, "findings/test_pages.py"),
    "regressions": (2, "findings/test_pages.py"),
    "debug-mode": (4, "debug/test_docs.py"),
    "dispatch-log": (1, "debug/test_docs.py"),
    "fx-interpreter": (4, "debug/test_docs.py"),
    "tensor-log": (3, "debug/test_docs.py"),
    "torchtitan": (1, "gpu/test_torchtitan.py"),
}


def is_formula_or_diagram(block):
    return bool(re.match(r"[\w ]+ = ", block) or re.search("[≤─]", block))


def test_every_quoted_output_has_a_check():
    quoted = {
        page: sum(not is_formula_or_diagram(block) for block in blocks(page, "text", "")) for page in PAGES
    }
    assert {page: count for page, count in quoted.items() if count} == {
        page: count for page, (count, _) in CHECKED.items()
    }
    for page, (_, file) in CHECKED.items():
        assert page in (ROOT / "tests" / file).read_text(encoding="utf-8")


def test_a_changed_word_or_size_is_noticed_and_a_changed_time_is_not():
    printed = "2.  gather   5 kB   <1.20 ms\nother"
    assert lines_not_printed("1. gather 5 kB 30 us\n...", printed) == []
    assert len(lines_not_printed("1. gather 6 kB 30 us\n1. scatter 5 kB 30 us", printed)) == 2


def follow(block, folder):
    """Runs a block's commands, and gives what the last one printed."""
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        start = words.index("commtrace")
        result = command("-m", *words[start:], cwd=folder, **dict(word.split("=") for word in words[:start]))
        assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_readme_quotes_the_demo(tmp_path, monkeypatch, capsys):
    follow("commtrace demo", tmp_path)
    monkeypatch.chdir(tmp_path)
    quoted_verdict, _, quoted = blocks("README", "text")[0].partition("\n\n")
    # Rows are ordered by their times, so which ones come first varies.
    monkeypatch.setattr("commtrace.report.sections.critical_path.SHOWN_ROWS", 1000)
    assert cli.main(["report", "runs/demo", "--all"]) == 0
    assert lines_not_printed(quoted, capsys.readouterr().out) == []

    # A busy machine changes how long the ranks wait for each other, and can make one of them slow.
    report = commtrace.load("runs/demo").report() | {"slowdowns": []}
    step = report["step_time"]
    step["waiting_ns"] = step["exposed_transfer_ns"] = step["total_ns"] // 4
    assert lines_not_printed(quoted_verdict, verdict(report)) == []


def test_the_tutorial_from_top_to_bottom(tmp_path):
    script, fix, query = blocks("tutorial", "python")
    trace, report, trace_and_diff = blocks("tutorial", "sh")
    finding, comparison, rows = blocks("tutorial", "text")
    (tmp_path / "stats.py").write_text(script)
    assert lines_not_printed(finding, follow(trace + report, tmp_path)) == []

    lines = script.splitlines(keepends=True)
    lines[int(re.search(r"stats\.py:(\d+)", finding)[1]) - 1] = fix
    (tmp_path / "stats.py").write_text("".join(lines))
    assert lines_not_printed(comparison, follow(trace_and_diff, tmp_path)) == []
    assert command("-c", query, cwd=tmp_path).stdout == rows


def test_the_stragglers_page_quotes_its_example(tmp_path):
    def anywhere(text):
        """On a busy machine the rank can be late in other steps too."""
        text = re.sub(r"( on \S+)?, in steps? [\d,-]*\d", "", text)
        return re.sub("those steps|every step", "that step", text)

    shutil.copytree(ROOT / "examples/workloads", tmp_path / "examples/workloads")
    printed = follow(*blocks("stragglers", "sh"), tmp_path)
    assert lines_not_printed(anywhere("".join(blocks("stragglers", "text"))), anywhere(printed)) == []


def test_the_hangs_page_quotes_the_diagnosis_of_a_stuck_data_loader(tmp_path, monkeypatch, capsys):
    """The journals are written here, with the page's times, so that nothing has to hang for half a minute."""
    times = T0 + 1000 * np.arange(1, 401)
    end = int(times[-1]) + 37_700_000_000
    for rank in range(4):
        with JournalWriter(tmp_path, rank, 4, state="open", end_ns=end, host="node0") as journal:
            call = {
                "site": journal.site("all_reduce", group=journal.group("0", range(4)), reduce_op="sum"),
                "context": journal.context(stack=["/job/train.py:49"], phase="other"),
                "in_numel": 4,
            }
            journal.collectives(issue_ns=times, step=np.arange(400) // 2, **call)
            if rank == 1:
                frames = [(22383, "/job/data.py", 18, "next_batch"), (22383, "/job/train.py", 44, "main")]
                journal.stacks(end - 10**9, frames)
            else:
                journal.collective(
                    issue_ns=times[-1] + 1000, step=200, status="pending", waiting=True, **call
                )
    monkeypatch.setattr("commtrace.cli.diagnose.watch", lambda tables: Liveness(set(range(4)), set(), False))
    assert cli.main(["diagnose", str(tmp_path)]) == 1
    assert [capsys.readouterr().out] == blocks("hangs", "text")
