"""Simulated ranks that each follow a script, and whose calls pair up by position as in a backend."""

from dataclasses import replace

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.tables import schema
from tests.support.generated_runs import MS, SECOND, Job

STEP = {"op": None}


def call(line, op="all_reduce", group="world", **columns):
    return {"op": op, "group": group, "source": line, **columns}


def played(scripts, groups=()):
    """Runs until every rank has finished or is blocked. A call ends if all members are in it and agree."""
    job, scripts = Job(len(scripts)), [list(script) for script in scripts]
    steps = [0] * len(scripts)
    for ranks in groups:
        job.group(ranks)
    while True:
        for rank, script in enumerate(scripts):
            while script and script[0] is STEP:
                steps[rank] += script.pop(0) is STEP
        ready = [
            group for group, ranks in job.groups.items() if _agree([scripts[r][:1] for r in ranks], group)
        ]
        if not ready:
            break
        members = job.groups[ready[0]]
        first = scripts[members[0]][0]
        job.compute(MS, members)
        job.collective(first["op"], ready[0], first.get("numel", 256), root=first.get("peer"))
        for rank in members:
            own = {name: value for name, value in scripts[rank].pop(0).items() if name != "numel"}
            job.rows[rank][-1].update(own, step=steps[rank])
    for rank, script in enumerate(scripts):
        if script:
            job.enter(rank, step=steps[rank], **script[0])
    return job


def _agree(heads, group):
    calls = {(c["group"], c["op"], c.get("numel")) if c else None for head in heads for c in head or [None]}
    return len(calls) == 1 and (calls.pop() or [None])[0] == group


def diagnosed(job, after=20 * SECOND, dead=(), options=None, **rows):
    """Looks `after` the last call. `rows` are further tables, by name."""
    tables = job.tables(ends=dict.fromkeys(job.world, max(job.now) + after), **options or {})
    added = {name: schema.from_rows(getattr(schema, name.upper()), table) for name, table in rows.items()}
    return Diagnosis.of(join_ranks(replace(tables, **added)), set(job.world) - set(dead))


def kinds(problems):
    return [(problem.kind, problem.ranks) for problem in problems]


def is_silent(diagnosis):
    return diagnosis.problems == diagnosis.suspicions == []
