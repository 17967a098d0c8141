"""Draws a job from a seed, and says what its right diagnosis is."""

import random
from dataclasses import dataclass
from pathlib import Path

BATCHES = 4  # in each of two epochs

# The world sizes of each layout. The last two are replicas of a pair of ranks.
LAYOUTS = {
    "by_hand": (2, 3, 4),
    "ddp": (2, 3, 4),
    "fsdp": (2, 3, 4),
    "tensor_data": (4, 6),
    "pipeline_data": (4, 6),
}
_OUT_OF_STEP = (
    *("call_site_mismatch", "size_mismatch", "operation_mismatch", "order_mismatch", "dtype_mismatch"),
    *("reduce_op_mismatch", "never_arrived", "wait_cycle", "unmatched_send", "unmatched_recv"),
)
# The kinds that are right for each fault, and the words that the message must have besides its marked lines.
FAULTS = {
    "stuck": (("never_arrived", "unmatched_send", "unmatched_recv"), "next_batch"),
    "spinning": (("never_arrived", "unmatched_send", "unmatched_recv"), "next_batch"),
    "killed": (("dead",), "died"),
    "raises": (("raised",), "a corrupt sample"),
    "all_stall": (("all_stalled",), "next_batch"),
    "extra_batch": (_OUT_OF_STEP, "uneven data"),
    "early_break": (_OUT_OF_STEP, "uneven data"),
    "skipped_call": (_OUT_OF_STEP, "skipped"),
    "extra_call": (_OUT_OF_STEP, "Likely cause"),
    "swapped_calls": (("call_site_mismatch",), "other order"),
    "other_line": (("call_site_mismatch",), "paired"),
    "wrong_size": (("size_mismatch",), "2 float32"),
    "unused_parameters": ((*_OUT_OF_STEP, "raised"), "a gradient"),
    "dropped_handle": (("never_waited",), "wait()"),
    "group_order": (("group_mismatch",), "new_group"),
    "world_size": (("never_joined",), "never started"),
}
HABITS = ("none", "root_branch", "one_rank_first", "stage_branch", "join", "writes_files", "evaluates")
_ONLY_IN = {"unused_parameters": ("ddp", "fsdp"), "join": ("ddp",), "stage_branch": ("pipeline_data",)}


@dataclass(frozen=True)
class Plan:
    seed: int
    fault: str  # or a habit
    layout: str
    world_size: int
    rank: int
    step: int
    validation_size: int  # where it is that of the metrics, calls can pair up wrongly and go on
    logs_among_replicas: bool

    @classmethod
    def draw(cls, seed: int, is_faulty: bool) -> "Plan":
        """Consecutive seeds go through the faults, or the habits, in turn."""
        chance, names = random.Random(f"{seed} {is_faulty}"), list(FAULTS if is_faulty else HABITS)
        fault = names[seed % len(names)]
        layout = chance.choice(_ONLY_IN.get(fault, list(LAYOUTS)))
        size = chance.choice([size for size in LAYOUTS[layout] if size >= 4 or fault != "group_order"])
        # A loop that is left before its first round cannot be told from a branch.
        step = chance.choice([s for s in range(2 * BATCHES) if s or fault != "early_break"])
        return cls(
            seed,
            fault,
            layout,
            size,
            chance.randrange(size),
            step,
            chance.choice((1, 3)),
            chance.random() < 0.5,
        )

    @property
    def is_faulty(self) -> bool:
        return self.fault in FAULTS

    @property
    def stall_after(self) -> int:
        return 3 if self.is_faulty else 60

    def is_answered_by(self, row: dict) -> bool:
        """Whether a row of `problems` or `suspicions` has the kind, the ranks, the lines and the cause."""
        kinds, words = FAULTS[self.fault]
        lines = enumerate(Path(__file__).with_name("_faulty_jobs.py").read_text().splitlines(), 1)
        marks = [
            f"_faulty_jobs.py:{n}" for n, line in lines if f" {self.fault}: " in line.partition("  #")[2]
        ]
        is_told = all(text in row["message"] for text in (words, *marks))
        return row["kind"] in kinds and self._blames(row["ranks"]) and is_told

    def _blames(self, ranks: list[int]) -> bool:
        if self.fault in ("all_stall", "dropped_handle"):
            return ranks == list(range(self.world_size))
        if self.fault == "world_size":
            return ranks == [self.world_size]
        # Two ranks that disagree have no majority, so a job of two may blame both.
        may_be_both = self.world_size == 2 and self.fault not in ("stuck", "spinning", "killed", "raises")
        return ranks == [self.rank] or (may_be_both and ranks == [0, 1])
