"""The manual's examples run, and print what the manual says."""

import contextlib
import io
import logging
import os
import re

import pytest

from tests.support.ranks import ROOT

PAGES = ["debug-mode.md", "tensor-log.md", "dispatch-log.md", "fx-interpreter.md"]
EXAMPLE = re.compile(r"(<!-- real ranks -->\n)?```python\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)


def _timeless(text):
    return re.sub(r"time<?=[\d.]+us", "time", text)


def _run_page(page, folder, on_real_ranks):
    """For each example, whether it is one for real ranks, what it printed, and what the page shows."""
    text = (ROOT / "docs" / page).read_text()
    examples = EXAMPLE.findall(text)
    assert len(examples) == text.count("```python") > 0
    logger, home = logging.getLogger("commtrace.dispatch"), os.getcwd()
    namespace, results = {"__name__": "__main__"}, []
    os.chdir(folder)
    try:
        for needs_real_ranks, code, shown in examples:
            if on_real_ranks or not needs_real_ranks:
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(code, namespace)
                results.append((bool(needs_real_ranks), _timeless(printed.getvalue()), _timeless(shown)))
    finally:
        os.chdir(home)
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
    return results


@pytest.mark.parametrize("page", PAGES)
def test_examples_print_what_is_shown_on_eight_fake_ranks(page, fake_world, tmp_path):
    for _, printed, shown in _run_page(page, tmp_path, False):
        assert printed == shown


@pytest.mark.parametrize("page", PAGES)
def test_examples_print_the_same_but_for_sizes_on_real_ranks(page, two_ranks, tmp_path):
    for results in two_ranks.run(_run_page, page, tmp_path, True):
        for is_exact, printed, shown in results:
            if not is_exact:
                printed, shown = (re.sub(r"\d+", "N", text) for text in (printed, shown))
            assert printed == shown
