"""The folders of csrc/ include each other in one direction only."""

import re

from tests.support.ranks import ROOT

# Lowest first. The files at the top put them together, but for the public header, which stands alone.
LAYERS = [
    "param_comms.h",
    "base",
    "python",
    "journal",
    "session",
    "device",
    "graphs",
    "groups",
    "causes",
    "replays",
    "collectives",
    "completion",
    "interception",
]


def layer_of(path):
    first = path.split("/")[0]
    return LAYERS.index(first) if "/" in path or first in LAYERS else len(LAYERS)


def test_no_file_includes_one_of_a_higher_layer():
    sources = {str(path.relative_to(ROOT / "csrc")): path for path in (ROOT / "csrc").rglob("*.[ch]*")}
    includes = [
        (name, included)
        for name, path in sources.items()
        for included in re.findall(r'#include "(.+)"', path.read_text())
    ]
    assert {included for _, included in includes} <= sources.keys()
    assert [pair for pair in includes if layer_of(pair[1]) > layer_of(pair[0])] == []
