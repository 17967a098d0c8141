"""Seeded jobs with everything that makes a part of a journal hard to read on its own."""

import random
from collections import Counter

import polars as pl
from polars.testing import assert_frame_equal

from commtrace.tables import schema
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter

US = 1000
FITTED = ("wait_for_peers_ns", "transfer_ns", "late_rank", "algbw_gbps", "busbw_gbps")


def comparable(frame, is_one_clock=True):
    """Each part fits the clocks of several hosts for itself, so their times may differ a little."""
    frame = frame.drop("_match", "_margin", "_message", strict=False)
    if "match_id" in frame:
        # A receive whose send is gone has an id only if its pair is never seen with a second tag.
        frame = frame.with_columns(
            pl.when((pl.col("op") != "recv") | pl.col("transfer_ns").is_not_null()).then("match_id")
        )
    if not is_one_clock:
        frame = frame.drop(*FITTED, *(name for name in frame.columns if name.endswith("_ns")), strict=False)
    return frame.with_columns(pl.col(pl.Categorical).cast(pl.String))


def assert_same_rows(pieces, whole, keep=lambda name, frame: frame):
    is_one_clock = whole.ranks["clock"].n_unique() == 1
    for name in schema.LONG:
        found = pl.concat(comparable(getattr(piece, name), is_one_clock) for piece in pieces)
        expected = comparable(keep(name, getattr(whole, name)), is_one_clock)
        order = [column for column in ("rank", "id", "collective_id", "step", "start_ns") if column in found]
        assert_frame_equal(found.sort(order), expected.sort(order), check_exact=True)


class RandomJob:
    """Writes journals in small chunks. `features` are those of FEATURES that the job has."""

    FEATURES = (
        *("tags", "far_peers", "replays", "redistributions", "splits", "late_errors", "abandoned"),
        *("no_steps", "uneven_steps", "steps_in_parts", "explicit_steps", "began_late", "hosts"),
    )

    def __init__(self, folder, seed, features=None, ranks=4, writer=JournalWriter, **options):
        self.draw = draw = random.Random(seed)
        chosen = {name for name in self.FEATURES if draw.random() < (0.15 if name == "no_steps" else 0.45)}
        self.features = has = chosen if features is None else set(features)
        self.ranks, self.now = list(range(ranks)), T0 + US
        self.journals = []
        for rank in self.ranks:
            host = rank // 2 if "hosts" in has else 0
            where = {"clock": f"boot{host}", "unix_start_ns": UNIX_T0 + host * 7 * 10**9, "job": "random"}
            explicit = "explicit_steps" in has
            self.journals.append(
                writer(
                    folder,
                    rank,
                    ranks,
                    **{"chunk_size": 4096, "explicit_steps": explicit, **where, **options},
                )
            )
        self.members = {"world": self.ranks, "low": self.ranks[:2], "high": self.ranks[2:], "gpu": self.ranks}
        self._groups = {
            (rank, name): self.journals[rank].group(
                name,
                members,
                backend="nccl" if name == "gpu" else "gloo",
                backend_seq=9 if "began_late" in has and name != "world" else 0,
            )
            for name, members in self.members.items()
            for rank in members
        }
        self._graphs = [self._graph(rank) for rank in self.ranks] if "replays" in has else []
        self._seqs, self._steps, self._began = Counter(), [0] * ranks, [T0] * ranks
        self._later, self._rounds = [], 0

    def run(self, rounds):
        """Each round is a step, for a rank that counts every one."""
        has, draw = self.features, self.draw
        for _ in range(rounds):
            self._rounds += 1
            for _ in range(draw.randrange(3, 14)):
                draw.choice([self._collective] * 3 + [self._messages, self._replay])()
            if "far_peers" in has and draw.random() < 0.1:
                self._far_message()
            due = [action for at, action in self._later if at == self._rounds]
            for action in due:
                action()
            self._end_step()
        return self

    def close(self):
        return [journal.close() for journal in self.journals]

    def _tick(self):
        self.now += self.draw.randrange(100 * US, 140 * US)
        return self.now

    def _site(self, rank, op, group):
        device = "cuda:0" if group == "gpu" else "cpu"
        return self.journals[rank].site(op, group=self._groups[rank, group], device=device)

    def _seq(self, *channel, count=1):
        self._seqs[channel] += count
        return self._seqs[channel] - count

    def _call(self, rank, op, group, issue_ns, done_ns, peer=-1, **fields):
        journal = self.journals[rank]
        channel = (op, peer) if op in ("send", "recv") else ()
        return journal.collective(
            site=self._site(rank, op, group),
            context=journal.context(module=f"m{self._rounds % 7}", stack=[f"train.py:{len(op)}"]),
            seq=self._seq(rank, group, *channel),
            step=self._steps[rank],
            issue_ns=issue_ns,
            done_ns=done_ns,
            peer=peer,
            **{"in_numel": 8, "wait_ns": issue_ns, **fields},
        )

    def _collective(self):
        has, draw = self.features, self.draw
        group, start = draw.choice(list(self.members)), self._tick()
        op = "all_to_all" if "splits" in has and draw.random() < 0.4 else "all_reduce"
        width, done = draw.choice([4, 4, 4, 900]), self._tick()
        is_caused = "redistributions" in has and draw.random() < 0.4
        fails = "late_errors" in has and draw.random() < 0.02
        for rank in self.members[group]:
            journal, step, issue = self.journals[rank], self._steps[rank], start + draw.randrange(50 * US)
            fields = {"status": "failed"} if fails else {}
            if op == "all_to_all":
                fields["in_splits"] = [1 + rank + self._rounds] * width
            if is_caused:
                fields["redistribution_id"] = journal.redistribution(
                    layout=journal.layout("[P]", "[R]"),
                    start_ns=issue - 20 * US,
                    end_ns=done + 9 * US,
                    step=step,
                    shape=[2] * (self._rounds % 9),
                )
            if "abandoned" in has and draw.random() < 0.01:
                fields |= {"abandoned": True, "wait_ns": 0}
            key = self._call(rank, op, group, issue, done + draw.randrange(2 * US), **fields)
            if group == "gpu":
                journal.stream_wait(key, issue_ns=issue + 1, reached_ns=issue + 2, step=step)
            if fails:
                self._later.append(
                    (self._rounds + 9, lambda j=journal, k=key: j.attach(k, error=f"lost {k}"))
                )

    def _messages(self):
        """With tags, they are received in the opposite order."""
        sender, receiver = self.draw.sample(self.ranks, 2)
        group = self.draw.choice(["world", "world", "gpu"])
        has_tags = "tags" in self.features and group == "world"
        tags = self.draw.sample(range(3), self.draw.randrange(1, 4)) if has_tags else [0]
        start = self._tick()
        ends = {tag: self._tick() for tag in tags}
        for rank, op, peer, order in ((sender, "send", receiver, 1), (receiver, "recv", sender, -1)):
            for place, tag in enumerate(tags[::order]):
                self._call(rank, op, group, start + place + rank, ends[tag], peer, tag=tag, out_numel=8)

    def _far_message(self):
        """A broadcast whose root goes on, and which the other member enters many steps later."""
        if (0, "far") not in self._groups:
            for rank in self.ranks[:2]:
                self._groups[rank, "far"] = self.journals[rank].group("far", self.ranks[:2], backend_seq=0)
        self._call(0, "broadcast", "far", self._tick(), self._tick(), peer=0)
        self._later.append(
            (self._rounds + 25, lambda: self._call(1, "broadcast", "far", self._tick(), self._tick(), peer=0))
        )

    def _graph(self, rank):
        journal, site = self.journals[rank], self._site(rank, "all_reduce", "gpu")
        calls = [{"site": site, "in_numel": 8, "redistribution": 0 if n == 1 else -1} for n in range(5)]
        return journal.graph(calls, [{"layout": journal.layout("[S(0)]", "[R]"), "shape": [3]}])

    def _replay(self):
        if not self._graphs:
            return
        issue = self._tick()
        edges = [self._tick() for _ in range(10)]
        for rank, journal in enumerate(self.journals):
            times = [edge + self.draw.randrange(2 * US) for edge in edges]
            journal.replay(
                self._graphs[rank],
                issue_ns=issue + rank,
                start_ns=times[0],
                done_ns=times[-1],
                seqs=[self._seq(rank, "gpu", count=5)],
                times=times,
                step=self._steps[rank],
            )

    def _end_step(self):
        has = self.features
        counting = [
            rank
            for rank in self.ranks
            if "no_steps" not in has and not ("uneven_steps" in has and rank == 1 and self._rounds % 3)
        ]
        in_parts = "steps_in_parts" in has and "explicit_steps" not in has
        for part in range(1 + in_parts):
            if part:
                self._collective()
            end = self._tick()
            for rank in counting:
                self._steps[rank] += not part
                self.journals[rank].step(self._steps[rank] - 1, self._began[rank], end)
        for rank, journal in enumerate(self.journals):
            journal.span("optimizer", end + 1, end + US, step=self._steps[rank], source="train.py:9")
            self._began[rank] = end if rank in counting else self._began[rank]
