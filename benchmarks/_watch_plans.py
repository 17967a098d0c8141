"""Draws the jobs that `watch` is tried on."""

import math
import random
from dataclasses import dataclass

LAYOUTS = ("ddp", "fsdp", "tensor_data", "pipeline_data", "pipeline")
# Each fault, and the kinds of event that name it rightly. A stage of one rank has no peers to go by.
SLOW = {
    "slow_batch": ("slow_rank", "pipeline_imbalance"),
    "slow_forward": ("slow_rank", "pipeline_imbalance"),
    "slow_update": ("slow_rank", "pipeline_imbalance"),
    "slow_loader": ("data_loading",),
}
_ABSENT = ("never_arrived", "unmatched_recv", "unmatched_send")
FATAL = {
    "stuck": _ABSENT,
    "killed": ("dead",),
    "stuck_in_forward": _ABSENT,
    "frozen": ("dead",),
    "raises": ("raised",),
    "spinning": _ABSENT,
}
_SLOW_SECONDS = 14
_LONGEST_DELAY = 1.5


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    steps: range
    seconds: float  # what it adds to a step

    def is_named_by(self, event: dict) -> bool:
        return event["kind"] in (SLOW | FATAL)[self.kind] and event["ranks"] == [self.rank]


@dataclass(frozen=True)
class Plan:
    seed: int
    layout: str
    world_size: int
    step_seconds: float
    steps: int
    faults: tuple[Fault, ...] = ()  # without any, it saves checkpoints and evaluates
    stall_after: float | None = None

    @classmethod
    def draw(cls, seed: int) -> "Plan":
        """A rank is slow for a while, twice over, and then one stops for good."""
        draw = random.Random(seed)
        layout = LAYOUTS[seed % len(LAYOUTS)]
        size = draw.choice([4, 4, 6] if layout.endswith("_data") else [2, 3, 4])
        seconds = math.exp(draw.uniform(math.log(0.05), math.log(0.95)))
        faults, step = [], 0
        for kind in (*draw.choices(list(SLOW), k=2), list(FATAL)[seed % len(FATAL)]):
            step += math.ceil(draw.uniform(10, 14) / seconds)
            delay = min(seconds * math.exp(draw.uniform(math.log(0.25), math.log(5))), _LONGEST_DELAY)
            steps = range(step, step + math.ceil(_SLOW_SECONDS / (seconds + delay)))
            rank = draw.randrange(size)
            if kind in SLOW and kind != "slow_forward":
                # A later stage would do this in its bubble, where it may cost nothing.
                rank -= rank % {"pipeline": size, "pipeline_data": 2}.get(layout, 1)
            faults.append(Fault(kind, rank, steps, delay))
            step = steps.stop
        # A rank that uses the CPU is taken to be working until --stall-after, a minute by default.
        stall_after = 8 if faults[-1].kind == "spinning" else None
        return cls(seed, layout, size, seconds, step, tuple(faults), stall_after)
