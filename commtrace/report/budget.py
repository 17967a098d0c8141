"""The message of a failed `expect`."""

from collections.abc import Iterator, Sequence

from commtrace.analysis.totals.budget import Breach
from commtrace.report import terminal
from commtrace.report.sections import Row, listed
from commtrace.report.sections.redistributions import forced_by
from commtrace.tables.text import counted

_SHOWN_SITES = 20
_NOUNS = {"calls": "call", "bytes": "byte", "implicit": "implicit redistribution"}


def describe(breaches: Sequence[Breach]) -> str:
    return "\n".join(terminal.printable(line) for breach in breaches for line in _lines(breach))


def _lines(breach: Breach) -> Iterator[str]:
    limit = breach.limit
    wanted = counted(limit.number, _NOUNS.get(limit.quantity, f"{limit.quantity} call"))
    found = f"found {breach.actual:,}{':' if breach.sites else '.'}"
    yield f"expected {'at most' if limit.is_ceiling else 'exactly'} {wanted}, {found}"
    for site in breach.sites[:_SHOWN_SITES]:
        op = site["op"] + (f" on {site['mesh_dim']}" if site["mesh_dim"] else "")
        yield f"  {site['calls']:,} x {listed(op, terminal.size(site['bytes']), _cause(site))}"
        module = terminal.modules([] if site["module"] is None else [site["module"]])
        phase = None if site["phase"] == "other" else site["phase"]
        if place := listed(site["source"] and terminal.short_source(site["source"]), phase, module):
            yield f"      {place}"
    if len(breach.sites) > _SHOWN_SITES:
        yield f"  ... and {len(breach.sites) - _SHOWN_SITES:,} more"


def _cause(site: Row) -> str:
    cause = listed(
        None if site["src"] and site["cause"] == "redistribution" else site["cause"], site["cause_detail"]
    )
    if not site["src"]:
        return cause
    move = " ".join(filter(None, [site["kind"], "redistribution", site["src"], "->", site["dst"]]))
    return listed(cause, " in ".join(filter(None, [move, forced_by(site)])))
