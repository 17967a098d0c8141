"""Says which part of torch or of a framework caused a collective: the `cause` and `cause_detail` columns.

The rules know frames by the manifest's pieces. Where a feature is off, a later and plainer rule answers.
"""

from collections.abc import Sequence

from commtrace.capture.causes.compiled.patches import follow_compiler
from commtrace.capture.causes.compiled.rule import CompiledCode
from commtrace.capture.causes.ddp import judge_ddp
from commtrace.capture.causes.dtensor import follow_dtensor, judge_dtensor, judge_redistribution
from commtrace.capture.causes.frameworks import follow_frameworks
from commtrace.capture.causes.fsdp import judge_fsdp1, judge_fsdp2
from commtrace.capture.causes.libraries import judge_library, judge_the_rest
from commtrace.capture.causes.pipeline import follow_pipelines, judge_pipeline
from commtrace.capture.causes.spmd import follow_spmd_types, judge_spmd_transition
from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import Modules
from commtrace.capture.context.frames import Frame
from commtrace.capture.context.meshes import MeshNames
from commtrace.capture.context.modules import ModulePaths
from commtrace.capture.context.names import Names
from commtrace.capture.context.spmd_axes import SpmdAxes

# The first to answer wins, so a part of torch comes before those that call it.
_RULES = (
    judge_redistribution,
    judge_spmd_transition,
    judge_fsdp2,
    judge_library,
    judge_dtensor,
    judge_fsdp1,
    judge_ddp,
    judge_pipeline,
)


def follow_causes(features: Features) -> None:
    follow_dtensor(features)
    follow_spmd_types(features)
    follow_pipelines(features)
    follow_compiler(features)
    follow_frameworks(features)


class Causes:
    def __init__(self, names: Names, modules: ModulePaths, meshes: MeshNames, axes: SpmdAxes) -> None:
        self._meshes = meshes
        self._refinements = Refinements(names, modules)
        self._compiled = CompiledCode(names, modules, axes)

    def judge(self, frames: Sequence[Frame]) -> Verdict:
        """Called once for each stack, which may be a collective's, a redistribution's or a module's."""
        if not frames or frames[0].runs(Modules.about_to_call):
            return Verdict()
        stack = Stack(frames)
        verdict = next(filter(None, (rule(stack, self._refinements) for rule in _RULES)), None)
        return self._compiled.judge(stack, verdict) or judge_the_rest(stack, self._refinements, self._meshes)
