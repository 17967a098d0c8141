"""Building and installing, away from the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress

import pytest

from commtrace.capture.native import build
from tests.support.ranks import ROOT, command, environment

# Stands in for the minute of real compiling. It logs each link, and then writes the library it was asked for.
COMPILER = """#!/bin/sh
for output; do :; done
case "$*" in *-shared*) echo link >> "$LINKS"; sleep "${PAUSE:-0.5}";; esac
echo built > "$output"
"""
BUILD = "from commtrace.capture.native.build import ensure_built; print(ensure_built())"


@pytest.fixture
def settings(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    return {
        "CXX": str(compiler),
        "COMMTRACE_CACHE": str(tmp_path / "cache"),
        "LINKS": str(tmp_path / "links"),
    }


def start_build(**settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", BUILD], env=environment(**settings), start_new_session=True, **pipes
    )


def test_ranks_that_start_together_compile_once_and_say_so(tmp_path, settings):
    outputs = [process.communicate() for process in [start_build(**settings) for _ in range(4)]]
    assert (tmp_path / "links").read_text() == "link\n"
    assert {path for path, _ in outputs} == {f"{tmp_path}/cache/{build.library_name()}\n"}
    assert sum("compiling" in said for _, said in outputs) == 1


def test_a_killed_build_holds_nobody_up(tmp_path, settings):
    killed = start_build(PAUSE="600", **settings)
    try:
        while not (tmp_path / "links").exists():
            assert killed.poll() is None
            time.sleep(0.02)
        # Its compiler lives on, as it does when a scheduler kills only the ranks.
        killed.kill()
        assert command("-c", BUILD, **settings).returncode == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(killed.pid, signal.SIGKILL)
        killed.communicate()
    assert not list((tmp_path / "cache").glob("*.tmp"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"CXX": "", "PATH": ""}, "no C++ compiler found"), ({"CXX": "false"}, "could not compile")],
)
def test_a_missing_or_broken_compiler_is_one_clear_line(settings, change, cause):
    result = command("-m", "commtrace", "build", **settings | change)
    assert result.returncode == 2
    (message,) = (line for line in result.stderr.splitlines() if "once" not in line or cause in line)
    assert cause in message


def test_the_native_tracer_compiles_without_warnings():
    library = build.ensure_built()
    log = library.with_name(f"{library.name}.log")
    assert not log.exists(), log.read_text()


def make_wheel(tmp_path, **settings):
    """Through a source archive, as a release would be, and unpacked as pip would."""
    source = tmp_path / "source"
    source.mkdir()
    for name in ("commtrace", "csrc", "monitoring"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    result = command(
        "-m", "build", "--no-isolation", "-o", tmp_path, source, cwd=tmp_path, PYTHONPATH="", **settings
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    return wheel.name, tmp_path / "site/commtrace"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix not in (".pyc", ".so")}


def test_a_wheel_holds_every_file_and_builds_the_same_library(tmp_path):
    name, package = make_wheel(tmp_path)
    assert name.endswith("py3-none-any.whl")
    assert files_in(package / "csrc") == files_in(ROOT / "csrc")
    assert (package / "py.typed").exists()
    assert set(os.listdir(package / "monitoring")) == {"alerts.yml", "dashboard.json"}
    assert files_in(package) >= files_in(ROOT / "commtrace")
    program = f"import commtrace; print(commtrace.get_include()); {BUILD}"
    found = command("-c", program, cwd=tmp_path, PYTHONPATH=str(package.parent)).stdout.splitlines()
    assert found[0] == str(package / "csrc")
    assert os.path.basename(found[1]) == build.library_name()


def test_a_wheel_built_ahead_of_time_needs_no_compiler(tmp_path, settings):
    name, package = make_wheel(tmp_path, COMMTRACE_PREBUILD="1", **settings)
    assert "linux" in name
    found = command(
        "-c", BUILD, cwd=tmp_path, **settings | {"PYTHONPATH": str(package.parent), "CXX": "absent"}
    )
    assert found.stdout == f"{package / build.library_name()}\n"
