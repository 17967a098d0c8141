from pathlib import Path

import pytest

from tests.sanitizers.reports import faults_in

OURS, TORCH = "_native.so", "libtorch_cpu.so"


def stack(libraries):
    lines = (f"    #{depth} <null> <null> ({name}+0x10)\n" for depth, name in enumerate(libraries))
    return "".join(lines) or "    [failed to restore the stack]\n"


def faults(folder, log):
    (folder / "process.1").write_text(log)
    return list(faults_in(folder, Path("cache", OURS)))


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [
        ([OURS, TORCH], [OURS], True),
        (["libtsan.so", "libstdc++.so", OURS, TORCH], [OURS], True),
        ([OURS], [], True),
        (["libtsan.so", TORCH, OURS], [OURS], False),
        ([OURS], ["libtsan.so", TORCH, OURS], False),
    ],
)
def test_a_race_counts_unless_another_library_made_an_access(tmp_path, first, second, counts):
    log = f"""==================
WARNING: ThreadSanitizer: data race (pid=1)
  Write of size 8 at 0x10 by main thread:
{stack(first)}
  Previous atomic read of size 1 at 0x10 by thread T2 (mutexes: write M1):
{stack(second)}
  Location is heap block of size 272 at 0x10 allocated by main thread:
{stack([TORCH])}
==================
ThreadSanitizer: reported 1 warnings
"""
    assert len(faults(tmp_path, log)) == counts


@pytest.mark.parametrize(
    "heading", ["==1==ERROR: AddressSanitizer: heap-use-after-free", "ThreadSanitizer: CHECK failed"]
)
def test_anything_else_counts_wherever_it_lies(tmp_path, heading):
    (fault,) = faults(tmp_path, f"{heading}\n{stack([TORCH])}")
    assert heading in fault
