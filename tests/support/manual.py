"""The manual's pages, their code blocks, and how quoted output is compared with the real one."""

import re

from tests.support.ranks import ROOT

PAGES = {
    "README": ROOT / "README.md",
    "CONTRIBUTING": ROOT / "CONTRIBUTING.md",
    **{path.stem.replace("README", "index"): path for path in sorted((ROOT / "docs").glob("*.md"))},
}


def blocks(page, *languages):
    text = PAGES[page].read_text(encoding="utf-8")
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def _steady_lines(text):
    """Without what changes from run to run: times, the order that they give, and the columns' widths."""
    text = re.sub(r"<?\d[\d.,]* (ns|us|ms|s)\b", "TIME", text)
    text = re.sub(r"(, about TIME)? \([\d.]+% of a step\)", "", text)
    text = re.sub(r"[\d.]+%", "SHARE", text)
    text = re.sub(r"(?m)^\d+\. ", "N. ", text)
    return [" ".join(line.split()) for line in text.splitlines() if line.strip() not in ("", "...")]


def lines_not_printed(quoted, printed):
    """The lines of an excerpt that the real output lacks."""
    assert _steady_lines(quoted)
    return [line for line in _steady_lines(quoted) if line not in _steady_lines(printed)]
