"""Lets a pipeline stage in a fake world learn the shapes that its neighbours would have sent it.

A gradient has the shape of its output. An input's shape is known only to the stage before, so the job is run
as that stage's rank too, just as far as it takes to find out.
"""

import collections
import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.manifest import FakePipelines
from commtrace.capture.fake_pieces import warn, warn_of_missing
from commtrace.errors import CommtraceError

# Set for a process that is run only to write this file.
_WANTED = "COMMTRACE_WANTED_SHAPES"

# From a rank and a folder, the arguments of Python that run the job as that rank.
CommandOf = Callable[[int, str], list[str]]


def serve_pipelines(command_of: CommandOf) -> None:
    """Call this before the job changes its environment or its folder."""
    ImportWatcher(FakePipelines.schedule.module, functools.partial(_patch, _Neighbours(command_of)))


class _Neighbours:
    def __init__(self, command_of: CommandOf) -> None:
        self._command_of = command_of
        self._environment, self._working_folder = dict(os.environ), os.getcwd()
        self._wanted = Path(os.environ[_WANTED]) if _WANTED in os.environ else None
        # A stage infers its shapes anew when the job turns from training to evaluation.
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()

    @functools.cached_property
    def _folder(self) -> Path:
        if self._wanted is not None:
            return self._wanted.parent
        self._temporary = tempfile.TemporaryDirectory(prefix="commtrace-")
        return Path(self._temporary.name)

    def _file(self, direction: str, stage: int) -> Path:
        self._counts[direction, stage] += 1
        return self._folder / f"stage-{stage}-{self._counts[direction, stage]}"

    def send(self, stage: Any, shapes: Any, receiver: int) -> None:
        if receiver > stage.stage_index:
            file = self._file("sent", stage.stage_index)
            file.write_bytes(pickle.dumps(shapes))
            if file == self._wanted:
                os._exit(0)

    def receive(self, stage: Any, sender: int) -> Any:
        if sender > stage.stage_index:
            gradients = (
                dataclasses.replace(output, requires_grad=False) if output.requires_grad else None
                for output in stage._stage_meta.outputs
            )
            return FakePipelines.gradient_shapes.get()(tuple(gradients))
        file = self._file("received", sender)
        if not file.exists():
            self._run_as(stage._resolve_peer_global_rank(sender), sender, file)
        return pickle.loads(file.read_bytes())

    def _run_as(self, rank: int, stage: int, file: Path) -> None:
        print(
            f"commtrace: running the job as rank {rank}, for the shapes that stage {stage} sends",
            file=sys.stderr,
        )
        ended = subprocess.run(
            [sys.executable, *self._command_of(rank, str(self._folder))],
            env=self._environment | {_WANTED: str(file)},
            cwd=self._working_folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if not file.exists():
            last = ended.stderr.decode(errors="replace").strip().splitlines()
            cause = next(
                (line for line in reversed(last) if not line.startswith("commtrace: ")), "no message"
            )
            raise CommtraceError(
                f"as rank {rank}, the job ended before stage {stage} sent its shapes: {cause}"
            )


def _patch(neighbours: _Neighbours, schedules: Any) -> None:
    warn_of_missing(FakePipelines)
    stage_type, schedule_type = (
        FakePipelines.receive.owner(),
        getattr(schedules, FakePipelines.schedule.name, None),
    )
    if not hasattr(stage_type, "_recv_meta"):
        return
    stage_type._send_meta = lambda stage, meta, dst_stage: neighbours.send(stage, meta, dst_stage)
    stage_type._recv_meta = lambda stage, src_stage: neighbours.receive(stage, src_stage)
    votes = [name for name in FakePipelines.votes if hasattr(schedule_type, name)]
    if not votes:
        warn(FakePipelines, f"{FakePipelines.schedule}.{FakePipelines.votes[-1]}")
    for name in votes:
        setattr(schedule_type, name, _without_vote(getattr(schedule_type, name), schedules))


def _without_vote(set_up: Callable[..., None], schedules: Any) -> Callable[..., None]:
    @functools.wraps(set_up)
    def decide_alone(schedule: Any, stages: list[Any], has_backward: bool, *args: Any, **kwargs: Any) -> None:
        if not all(isinstance(stage, schedules.PipelineStage) for stage in stages):
            return set_up(schedule, stages, has_backward, *args, **kwargs)
        modes = schedules.InferenceMode
        infers = any(modes.needs_dynamic(stage._user_meta, has_backward) for stage in stages)
        # The newer function does more than vote, and refuses to infer shapes on the fake backend.
        if set_up.__name__ != FakePipelines.votes[0]:
            from unittest import mock

            with mock.patch.object(modes, "needs_dynamic", return_value=False):
                set_up(schedule, stages, has_backward, *args, **kwargs)
        for stage in stages:
            # A process that is run for its shapes infers them even where they were given.
            stage._inference_mode = modes.DYNAMIC if infers or _WANTED in os.environ else modes.STATIC

    return decide_alone
