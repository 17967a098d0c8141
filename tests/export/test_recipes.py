"""The SQL in docs/perfetto.md, run from the page itself."""

import re

import pytest

from commtrace.api import Run
from tests.export.runs import call, redistribution, tables
from tests.support.perfetto import query
from tests.support.ranks import ROOT

ANSWERS = {
    "Time and bytes by operation, on rank 0": [
        ("all_reduce", 2, 9_000_900, 128),
        ("barrier (pending)", 1, 500, 0),
    ],
    "The redistributions behind the traffic": [("[P] -> [R]", "implicit", "train.py:10", 2, 9_001_000)],
    "Who the others waited for": [(1, 8_999_000)],
    "The slowest steps": [(0, 10_000_000), (1, 2_000)],
    "Calls that did not finish": [(0, "barrier (pending)", "train.py:99")],
}


@pytest.mark.parametrize(("suffix", "prefix"), [("pftrace", "debug."), ("json", "args.")])
def test_each_recipe_gives_the_right_answer(suffix, prefix, tmp_path):
    page = (ROOT / "docs" / "perfetto.md").read_text(encoding="utf-8")
    recipes = dict(re.findall(r"^### (.*?)\n.*?```sql\n(.*?)```", page, re.MULTILINE | re.DOTALL))
    assert len(recipes) == page.count("```sql")

    calls = [
        call(0, 1000, 9_001_000, seq=0, redistribution_id=0),
        call(1, 9_000_000, 9_001_000, seq=0, redistribution_id=0),
        *(call(rank, 10_000_100, 10_001_000, seq=1, step=1) for rank in (0, 1)),
        call(0, 10_002_000, None, "barrier", seq=2, in_bytes=0, out_bytes=0, source="train.py:99"),
    ]
    causes = [redistribution(rank, 0, 9_002_000, "[P]", kind="implicit") for rank in (0, 1)]
    steps = [(0, 0, 0, 10_000_000), (1, 0, 0, 9_500_000), (0, 1, 10_000_000, 10_002_000)]
    Run(tables(calls, causes, steps, end=10_002_500)).export(tmp_path / f"a.{suffix}")

    results = query(tmp_path / f"a.{suffix}", *(sql.replace("debug.", prefix) for sql in recipes.values()))
    rows = [[tuple(row.values()) for row in result] for result in results]
    assert dict(zip(recipes, rows, strict=True)) == ANSWERS
