"""The picture in a page: boxes in rows, with an arrow from each to those that it waits for."""

from xml.etree.ElementTree import Element, SubElement, tostring

from rich.cells import cell_len, chop_cells

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.report import terminal
from commtrace.report.wait_picture.boxes import Box, Picture, short_name
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_WIDTH, _GAP, _ROW_GAP, _LINE, _PADDING = 288, 16, 40, 17, 9
_COLUMNS = 37  # of 12 px monospace that fit a box
_KEPT_START = 20
_FAULT, _WAITING, _OTHER = ("#fdecea", "#c0392b"), ("#f2f8fc", "#0072b2"), ("#f7f7f7", "#999")


def draw(tables: Tables, diagnosis: Diagnosis) -> str | None:
    """An `<svg>` with its text escaped, which needs no script or style. None as for `Picture.of`."""
    if (picture := Picture.of(tables, diagnosis)) is None:
        return None
    rows = [row for row in (*picture.rows, picture.others) if row]
    width = max(map(len, rows)) * (_WIDTH + _GAP)
    svg = Element("svg", {"role": "img", "aria-label": "Who waits for whom", "font-size": "12"})
    places: dict[Box, tuple[float, float, float]] = {}  # the middle, the top and the bottom
    top = _ROW_GAP if any(box.targets for box in rows[0]) else 2
    for row in rows:
        height = max(len(_lines(box)) for box in row) * _LINE + 2 * _PADDING
        for number, box in enumerate(row):
            middle = width / 2 + (number - (len(row) - 1) / 2) * (_WIDTH + _GAP)
            places[box] = middle, top, top + height
            colours = _FAULT if box.at_fault else _OTHER if row is picture.others else _WAITING
            _draw_box(svg, box, (middle - _WIDTH / 2, top, height), colours)
        top += height + _ROW_GAP
    for box, place in places.items():
        for target in box.targets:
            _draw_arrow(svg, place, places[target])
    svg.set("viewBox", f"0 0 {width} {top - _ROW_GAP + 2}")
    svg.set("style", f"width: {width}px; max-width: 100%; font-family: ui-monospace, monospace")
    return tostring(svg, "unicode")


def _lines(box: Box) -> list[str]:
    name = short_name(box.ranks)
    return [name, *filter(None, ["at fault" * box.at_fault, box.waiting, box.doing, *box.details])]


def _fitted(line: str) -> str:
    """Without its middle if it is too long, since the end of a path says most."""
    line = terminal.printable(line)
    if cell_len(line) <= _COLUMNS:
        return line
    start, end = chop_cells(line, _KEPT_START)[0], chop_cells(line[::-1], _COLUMNS - _KEPT_START - 1)[0]
    return f"{start}\N{HORIZONTAL ELLIPSIS}{end[::-1]}"


def _draw_box(svg: Element, box: Box, place: tuple[float, float, float], colours: tuple[str, str]) -> None:
    (left, top, height), (fill, stroke) = place, colours
    group, lines = SubElement(svg, "g", transform=f"translate({left:g} {top:g})"), _lines(box)
    SubElement(group, "title").text = "\n".join(map(terminal.printable, [name_ranks(box.ranks), *lines[1:]]))
    SubElement(group, "rect", width=str(_WIDTH), height=f"{height:g}", rx="5", fill=fill, stroke=stroke)
    for number, line in enumerate(lines):
        text = SubElement(group, "text", x=str(_PADDING), y=str(_PADDING + _LINE * (number + 1) - 4))
        text.text = _fitted(line)
        text.set("fill", stroke if box.at_fault and number < 2 else "#555" if line in box.details else "#222")
        if number == 0:
            text.set("font-weight", "bold")


def _draw_arrow(svg: Element, start: tuple[float, float, float], end: tuple[float, float, float]) -> None:
    """Only within a row or to the next, where it crosses no box. The box's text names the other targets."""
    (x0, top0, bottom0), (x1, top1, bottom1) = start, end
    if top0 == top1:
        # An arc over the row. The one that leads back lies outside it.
        leaves, arrives, lift = (48, 96, -28) if x0 == x1 else (48, -48, -28) if x0 < x1 else (-24, 24, -38)
        x0, x1, y0, y1, down = x0 + leaves, x1 + arrives, top0, top1, 1
    elif top0 - bottom1 == _ROW_GAP:
        x1 += (x0 - x1) / 8
        y0, y1, lift, down = top0, bottom1, -_ROW_GAP // 2, -1
    elif top1 - bottom0 == _ROW_GAP:
        x0, x1, y0, y1, lift, down = x0 + 60, x1 + 60, bottom0, top1, _ROW_GAP // 2, 1
    else:
        return
    curve = f"M{x0:g} {y0:g}C{x0:g} {y0 + lift:g} {x1:g} {y1 - down * abs(lift):g} {x1:g} {y1 - down * 7:g}"
    SubElement(svg, "path", d=curve, fill="none", stroke="#555")
    SubElement(svg, "path", d=f"M{x1:g} {y1:g}l-4 {-8 * down}h8z", fill="#555")
