"""What a watch knows at one moment. The terminal view and the metrics read nothing else of it."""

from dataclasses import dataclass
from typing import Literal

Category = Literal["problem", "suspicion", "slowdown"]
# `restarting`: the ranks have failed, and their launcher may yet start them again.
JobState = Literal["waiting", "running", "restarting", "ended"]


@dataclass(frozen=True)
class Trouble:
    """A problem or a suspicion of `diagnose`, or a slowdown of `report`."""

    category: Category
    kind: str
    ranks: tuple[int, ...]
    message: str


@dataclass(frozen=True)
class StepTime:
    """A mean over recent typical steps. The total is the sum of the rest."""

    total_ns: int
    compute_ns: int
    exposed_transfer_ns: int
    waiting_ns: int


@dataclass(frozen=True)
class RankSnapshot:
    rank: int
    host: str | None
    state: str  # running, frozen, dead, closed, raised or stopped, as in `RankStatus`
    idle_ns: int  # from its last progress to its last heartbeat
    in_call: bool  # a thread waits in a call, or a call's kernel has begun and not ended
    allowance_ns: int = 0  # how long it may stand still, given what it is doing
    step: int | None = None  # the one that it is in
    step_time: StepTime | None = None
    doing: str | None = None  # where it is, once it has stood still for a while


@dataclass(frozen=True)
class Snapshot:
    state: JobState = "waiting"
    run: int = 0  # counts the runs that this watch has followed, so it changes at each restart
    attempt: int = 0  # as the launcher counts its restarts
    world_size: int | None = None
    ranks: tuple[RankSnapshot, ...] = ()  # those with a journal in the folder, in order
    troubles: tuple[Trouble, ...] = ()  # those that have begun and not ended, problems first
    asides: tuple[Trouble, ...] = ()  # suspicions, and slowdowns that are planned or too slight for an event
    step_time: StepTime | None = None  # a mean over the ranks
    recent_steps_ns: tuple[int, ...] = ()  # the lengths of the last steps, oldest first
    notes: tuple[str, ...] = ()
