"""Gives each process group of a run its key in the `group` column."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


def group_labels(groups: Mapping[_Key, tuple[str, Any]]) -> dict[_Key, str]:
    """`groups` gives each one's name, and a value that orders those that share it: `0#1`, `0#2`."""
    namesakes = defaultdict(list)
    for key, (name, _) in groups.items():
        namesakes[name or "unnamed"].append(key)
    labels, taken = {}, set(namesakes)
    for name, keys in namesakes.items():
        if len(keys) == 1:
            labels[keys[0]] = name
            continue
        for number, key in enumerate(sorted(keys, key=lambda key: groups[key][1]), 1):
            label = f"{name}#{number}"
            while label in taken:
                label += "#"
            taken.add(label)
            labels[key] = label
    return labels
