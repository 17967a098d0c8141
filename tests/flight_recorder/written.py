"""Dumps that are written by hand, in the shape that NCCL's backend gives them."""

import json
import pickle

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.tables.reader import read

START_NS = 1_750_000_000 * 10**9


class Job:
    """`groups` gives the members of each group by its description. The world is `default_pg`."""

    def __init__(self, world_size, **groups):
        self.groups = [("default_pg", list(range(world_size)))]
        self.groups += [(kind, list(ranks)) for kind, several in groups.items() for ranks in several]
        self.entries = {rank: [] for rank in range(world_size)}
        self._own = {rank: [] for rank in range(world_size)}
        for name, (_, ranks) in enumerate(self.groups):
            for rank in ranks:
                self._own[rank].append(name)

    def call(self, ranks, op="all_reduce", group="default_pg", *, done=True, size=4, line=1, **fields):
        """A message's `op` is such as `("send", 3)`, with the other end's global rank."""
        for rank in ranks:
            name = next(name for name in self._own[rank] if self.groups[name][0] == group)
            members, entries = self.groups[name][1], self.entries[rank]
            last = next((e for e in reversed(entries) if e["process_group"][0] == str(name)), {})
            is_message, title = not isinstance(op, str), op
            if is_message:
                arrow = "->" if op[0] == "send" else "<-"
                title = f"{op[0]} {members.index(rank)}{arrow}{members.index(op[1])}"
            entries.append(
                {
                    "frames": [{"name": "train", "filename": "/job/train.py", "line": line}],
                    "record_id": len(entries),
                    "pg_id": self._own[rank].index(name),
                    "process_group": (str(name), group),
                    "collective_seq_id": last.get("collective_seq_id", 0) + (not is_message),
                    "p2p_seq_id": last.get("p2p_seq_id", 0) + is_message,
                    "op_id": last.get("op_id", 0) + 1,
                    "profiling_name": f"nccl:{title}",
                    "time_created_ns": START_NS + len(entries) * 10**6,
                    "input_sizes": [[size]],
                    "input_dtypes": ["Float"],
                    "output_sizes": [[size]],
                    "output_dtypes": ["Float"],
                    "state": "completed" if done else "scheduled",
                    "time_discovered_completed_ns": START_NS + len(entries) * 10**6 + 999 if done else None,
                    "retired": done,
                    "timeout_ms": 600_000,
                    "is_p2p": is_message,
                    **fields,
                }
            )
        return self

    def dump(self, rank, *, keep=None, only_unfinished=False):
        status, config = {}, {}
        for entry in self.entries[rank]:
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            counters = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
            counters["last_enqueued_collective"] = number
            if entry["state"] == "completed":
                counters["last_completed_collective"] = number
            name, description = entry["process_group"]
            config[name] = {"name": name, "desc": description, "ranks": str(self.groups[int(name)][1])}
        entries = self.entries[rank][-keep if keep else 0 :]
        entries = [entry for entry in entries if not (only_unfinished and entry["state"] == "completed")]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}

    def write(self, folder, name="trace_{}", *, without=(), **options):
        for rank in self.entries.keys() - set(without):
            dump = self.dump(rank, **options)
            data = json.dumps(dump).encode() if name.endswith(".json") else pickle.dumps(dump, 2)
            (folder / name.format(rank)).write_bytes(data)
        return folder


def examined(path):
    tables = join_ranks(read(path))
    return tables, Diagnosis.of(tables)


def verdict(path):
    """Each problem's kind and ranks. Suspicions count too."""
    diagnosis = examined(path)[1]
    return sorted((problem.kind, problem.ranks) for problem in diagnosis.problems + diagnosis.suspicions)


def absent_in_three_dimensions(tensor, stages, replicas, absent):
    """One rank stops. Its peers wait for it, later stages for those, and the other replicas for them all."""
    size, width = tensor * stages * replicas, tensor * stages
    job = Job(
        size,
        mesh_tp=[range(first, first + tensor) for first in range(0, size, tensor)],
        mesh_pp=[range(r, r + width, tensor) for r in range(size) if r % width < tensor],
        mesh_dp=[range(first, size, width) for first in range(width)],
    )
    for group in ("default_pg", "mesh_tp", "mesh_pp", "mesh_dp"):
        job.call(range(size), group=group)
    for rank in set(range(size)) - {absent}:
        if rank // tensor == absent // tensor:
            job.call([rank], group="mesh_tp", done=False, line=20)
        elif rank // width == absent // width:
            peer = rank - tensor if rank > absent else rank + tensor
            job.call([rank], ("recv", peer), "mesh_pp", done=False, line=30)
        else:
            job.call([rank], group="mesh_dp", done=False, line=40)
    return job
