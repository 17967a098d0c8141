# What csrc/bindings.cpp and csrc/causes/bindings.cpp define. An `_Id` names one of the journal's definitions,
# and 0 is null. An `_Address` is that of a C++ process group, or the id() of a module.

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch

_Id: TypeAlias = int
_Address: TypeAlias = int
_Result = TypeVar("_Result")

class Recording:
    def flush(self) -> bool: ...
    def set_rank(self, rank: int, world_size: int, /) -> None: ...

class Session:
    def __init__(self, describer: object, /) -> None: ...
    def open(
        self,
        descriptor: int,
        path: bytes,
        process: str,
        max_size: int,
        heartbeat_period_ns: int,
        stall_after_ns: int,
        mappable: bool,
        observed: bool,
        /,
    ) -> Recording: ...
    def close(self, recording: Recording, error: bytes | None, /) -> None: ...
    def step(self) -> None: ...
    def string(self, text: bytes, /) -> _Id: ...
    def layout(self, row: Sequence[int], /) -> _Id: ...
    def name_module(
        self, module: object, path: _Id, root: int, data_parallel: _Address, parameters: Iterable[object], /
    ) -> None: ...
    def name_group(self, group: _Address, dimension: _Id, /) -> None: ...
    def expect_meshes(self) -> None: ...

class LocalSlot:
    def __init__(self, depth: int, slot: int, /) -> None: ...

class StackInfo:
    cause: _Id
    detail: _Id
    in_checkpoint: bool
    recomputing: bool
    in_optimizer: bool
    blocking_p2p: bool
    made_node: bool
    optimizer_result: LocalSlot
    tensor: LocalSlot
    operator_schema: LocalSlot
    argument_index: LocalSlot
    arguments: LocalSlot
    refined: LocalSlot
    refiner: int
    def __init__(self) -> None: ...

class Mesh:
    def __init__(self, dimensions_by_group: dict[_Id, _Id], /) -> None: ...

class Layout:
    def __init__(self, row: _Id, mesh: Mesh, src: str, dst: str, /) -> None: ...

class Refinement:
    def __init__(
        self,
        *,
        cause: _Id = 0,
        detail: _Id = 0,
        bucket: int = -1,
        stage: int = -1,
        microbatch: int = -1,
        phase: _Id = 0,
        stack: _Id = 0,
        module: _Id = 0,
        module_object: _Address = 0,
        mesh: Mesh | None = None,
        layout: Layout | None = None,
        shape: Sequence[int] | None = None,
        key: int = 0,
        begins: bool = True,
    ) -> None: ...

class CodeOwner:
    USER: ClassVar[CodeOwner]
    TORCH: ClassVar[CodeOwner]
    STANDARD: ClassVar[CodeOwner]
    BOUNDARY: ClassVar[CodeOwner]
    @property
    def name(self) -> str: ...
    @property
    def value(self) -> int: ...

class Hook:
    MODULE_CALL: ClassVar[Hook]
    OPTIMIZER_STEP: ClassVar[Hook]
    PRIMING: ClassVar[Hook]
    RECOMPUTE: ClassVar[Hook]
    NODE_FORWARD: ClassVar[Hook]
    MESH_INIT: ClassVar[Hook]
    SPMD_TRANSITION: ClassVar[Hook]
    SELF_TEST: ClassVar[Hook]
    @property
    def name(self) -> str: ...
    @property
    def value(self) -> int: ...

class ParamCommsDebugInfo:
    def __init__(
        self,
        seq: int,
        group: str,
        description: str,
        size: int,
        ranks: Sequence[int],
        rank: int,
        name: str,
        in_numel: int,
        out_numel: int,
        dtype: torch.dtype,
        in_splits: Sequence[int],
        out_splits: Sequence[int],
        /,
    ) -> None: ...
    @property
    def seq(self) -> int: ...
    @property
    def group(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def in_numel(self) -> int: ...
    @property
    def out_numel(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def in_splits(self) -> list[int]: ...
    @property
    def out_splits(self) -> list[int]: ...
    def getRank(self) -> int: ...
    def getCollectiveName(self) -> str: ...
    def getColumnName(self) -> str: ...
    def getInMessageSize(self) -> int: ...
    def getOutMessageSize(self) -> int: ...
    def getDType(self) -> torch.dtype: ...
    def getInputSplitSizes(self) -> list[int]: ...
    def getOutputSplitSizes(self) -> list[int]: ...

class TagScope:
    def __init__(
        self,
        info: ParamCommsDebugInfo,
        inputs: Sequence[torch.Tensor] | None,
        outputs: Sequence[torch.Tensor] | None,
        /,
    ) -> None: ...
    def close(self, failed: bool, /) -> None: ...

# The job's signal handlers wait until the function is over, so no `except` in it can catch what they raise.
def call_uninterrupted(function: Callable[..., _Result], /, *arguments: Any) -> _Result: ...
def define_stack(session: Session, lines: Sequence[tuple[_Id, _Id, _Id]], /) -> _Id: ...
def withhold_other_phase(session: Session, /) -> None: ...
def hook(function: Callable[..., Any], kind: Hook, /) -> None: ...
def unhook(function: Callable[..., Any], /) -> None: ...
def intercept_collectives() -> None: ...
def note(text: str, /) -> None: ...
def wrap_redistribute(original: Callable[..., Any], /) -> Callable[..., Any]: ...
def wrap_start_coalescing(original: Callable[..., Any], owner: type, /) -> Callable[..., Any]: ...
def wrap_end_coalescing(original: Callable[..., Any], owner: type, /) -> Callable[..., Any]: ...
def wrap_with_note(original: Callable[..., Any], owner: type, text: str, /) -> Callable[..., Any]: ...
