"""Draws a snapshot for a terminal of any size, and an event as one line."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from commtrace.report.terminal import duration, percent, plain
from commtrace.tables.text import counted, name_ranks
from commtrace.watch.events import Event
from commtrace.watch.snapshot import RankSnapshot, Snapshot, StepTime, Trouble

_STATES = {
    "waiting": "waiting for a job",
    "running": "running",
    "restarting": "the ranks have ended; waiting to see if they restart",
    "ended": "ended",
}
_COLOURS = {"problem": "red", "slowdown": "yellow", "suspicion": "default"}
_BARS = "▁▂▃▄▅▆▇█"
_FEWEST_RANK_ROWS = 3
_MOST_RANK_ROWS = 16
_LONGEST_HOST = 20


def event_line(event: Event) -> Text:
    style = _COLOURS[event.trouble.category] if event.state == "began" else "green"
    return Text.assemble(
        plain(time.strftime("%Y-%m-%d %H:%M:%S "), "dim"),
        plain(f"{event.state} {_title(event.trouble)}:", style),
        plain(" " + event.message.replace("\n", " ")),
    )


def draw(snapshot: Snapshot, title: str, console: Console) -> Text:
    """It fits the console. The troubles get the room first, and the ranks what is left."""
    width, height = console.width, console.height - 1
    top = [_headline(snapshot, title), *_step_lines(snapshot, width, console.options.ascii_only)]
    for_ranks = min(len(snapshot.ranks), _FEWEST_RANK_ROWS) + 3
    top += _trouble_lines(snapshot, console, max(height - len(top) - for_ranks, 2))
    lines = [*top, *_rank_lines(snapshot, width, height - len(top))][: max(height, 1)]
    for line in lines:
        line.truncate(width, overflow="crop" if console.options.ascii_only else "ellipsis")
    return Text("\n", no_wrap=True).join(lines)


def _title(trouble: Trouble) -> str:
    return trouble.kind + (f" on {name_ranks(trouble.ranks)}" if trouble.ranks else "")


def _headline(snapshot: Snapshot, title: str) -> Text:
    is_reading = snapshot.state == "running" and not snapshot.ranks
    facts = ["reading the journals" if is_reading else _STATES[snapshot.state]]
    if count := len(snapshot.ranks):
        is_part = count < (snapshot.world_size or 0)
        facts.append(f"{count:,} of {snapshot.world_size:,} ranks" if is_part else counted(count, "rank"))
    if steps := [rank.step for rank in snapshot.ranks if rank.step is not None]:
        facts.append(f"step {max(steps):,}")
    if snapshot.attempt:
        facts.append(f"after {counted(snapshot.attempt, 'restart')}")
    return Text.assemble(plain(", ".join(facts).capitalize(), "bold"), plain(f"  {title}", "dim"))


def _step_lines(snapshot: Snapshot, width: int, is_ascii: bool) -> Iterator[Text]:
    if not (step := snapshot.step_time) or not step.total_ns:
        return
    names = "computing", "exposed", "waiting"
    parts = [
        f"{name} {percent(part / step.total_ns)}" for name, part in zip(names, _parts(step), strict=True)
    ]
    yield Text.assemble(plain(f"Step time {duration(step.total_ns)}", "bold"), f"  {', '.join(parts)}")
    if len(steps := snapshot.recent_steps_ns[-max(width - 36, 8) :]) > 1 and not is_ascii:
        # A checkpoint must not flatten the rest.
        top = max(min(max(steps), 2 * sorted(steps)[len(steps) * 9 // 10]), 1.8 * min(steps), 1)
        bars = "".join(_BARS[min(int(len(_BARS) * length / top), len(_BARS) - 1)] for length in steps)
        scale = f"  last {len(steps)}, {duration(min(steps))} to {duration(max(steps))}"
        yield Text.assemble((bars, "cyan"), (scale, "dim"))


def _parts(step: StepTime) -> tuple[int, int, int]:
    return step.compute_ns, step.exposed_transfer_ns, step.waiting_ns


def _trouble_lines(snapshot: Snapshot, console: Console, room: int) -> list[Text]:
    if not snapshot.ranks:
        return []

    def block(heading: Text, message: str, style: str = "") -> list[Text]:
        lines = (plain(line, style).wrap(console, max(console.width - 2, 1)) for line in message.split("\n"))
        return [heading, *(Text.assemble("  ", part) for line in lines for part in line)]

    blocks = [
        block(
            plain(f"{each.category.capitalize()}: {_title(each)}", f"bold {_COLOURS[each.category]}"),
            each.message,
        )
        for each in snapshot.troubles
    ]
    if not blocks:
        is_live = snapshot.state == "running"
        blocks = [[plain("No alerts", "green")]] * is_live
    blocks += (
        block(plain(f"Noticed: {_title(each)}", "dim"), each.message, "dim") for each in snapshot.asides
    )
    blocks += (list(plain(f"Note: {note}", "dim").wrap(console, console.width)) for note in snapshot.notes)
    return [Text(), *_fitted(blocks, room - 1)] if blocks else []


def _fitted(blocks: list[list[Text]], room: int) -> list[Text]:
    """The longest block loses its last lines first. Where even headings do not fit, the last blocks go."""
    most = max(map(len, blocks))
    while most > 2 and sum(min(len(block), most) for block in blocks) > room:
        most -= 1
    lines: list[Text] = []
    for number, block in enumerate(blocks):
        is_last = number == len(blocks) - 1
        if lines and len(lines) + min(len(block), most) + (not is_last) > room:
            return [*lines, plain(f"... and {len(blocks) - number:,} more", "dim")]
        lines += block[:most]
        if len(block) > most:
            lines[-1].rstrip()
            lines[-1].append(" ...")
    return lines


def _rank_lines(snapshot: Snapshot, width: int, room: int) -> list[Text]:
    ranks, count = snapshot.ranks, min(room - 2, _MOST_RANK_ROWS)
    if not ranks or count < 1:
        return []
    shown = ranks if len(ranks) <= count else _most_notable(snapshot)[: count - 1]
    blamed = {rank: _COLOURS[each.category] for each in snapshot.troubles[::-1] for rank in each.ranks}
    rows = [["rank", "host", "step", "computing", "exposed", "waiting", "state"], *map(_cells, shown)]
    # A narrow terminal keeps the columns that tell a slow rank from its peers.
    columns = [0, 1, 2, 3, 4, 5] if width >= 76 else [0, 2, 3, 5] if width >= 50 else [0, 3]
    widths = {column: max(len(row[column]) for row in rows) for column in columns}
    styles = ["underline", *(blamed.get(rank.rank, "") for rank in shown)]
    lines = [Text()]
    for row, style in zip(rows, styles, strict=True):
        cells = [(str.ljust if column == 1 else str.rjust)(row[column], widths[column]) for column in columns]
        lines.append(plain("  ".join([*cells, row[-1]]), style))
    if rest := sorted(set(ranks) - set(shown), key=lambda rank: rank.rank):
        lines.append(plain(_summary(rest), "dim"))
    return lines


def _most_notable(snapshot: Snapshot) -> list[RankSnapshot]:
    """Those at fault, those that differ from most in how they are, and then those with the most work."""
    blamed = {rank for trouble in snapshot.troubles for rank in trouble.ranks}
    alike = Counter((rank.state, rank.doing) for rank in snapshot.ranks)
    return sorted(
        snapshot.ranks,
        key=lambda rank: (
            rank.rank not in blamed,
            alike[rank.state, rank.doing],
            -(rank.step_time.compute_ns if rank.step_time else 0),
        ),
    )


def _cells(rank: RankSnapshot) -> list[str]:
    times = map(duration, _parts(rank.step_time)) if rank.step_time else "---"
    state = rank.state
    if rank.doing:
        state = f"{rank.idle_ns / 1e9:,.0f} s {rank.doing}"
    step = "-" if rank.step is None else f"{rank.step:,}"
    return [str(rank.rank), (rank.host or "-")[:_LONGEST_HOST], step, *times, state]


def _summary(ranks: Sequence[RankSnapshot]) -> str:
    states = Counter("in a call" if rank.doing and rank.in_call else rank.state for rank in ranks)
    text = "... and " + ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    if work := [rank.step_time.compute_ns for rank in ranks if rank.step_time]:
        text += f", computing {duration(min(work))} to {duration(max(work))}"
    return text
