"""What the tracer is told of a framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from commtrace.capture.compat.pieces import Attribute, Code, Feature


@dataclass(frozen=True)
class Framework:
    cause: str
    feature: type[Feature]  # its entry in the manifest, whose `plumbing` says which frames are its own
    # The first piece that is on the stack gives `cause_detail`, so a reason comes before a means.
    details: Mapping[Code, str]
    # Methods that take a whole step of the optimizer, with the communication around it.
    steps: tuple[Attribute, ...] = ()
    # Methods that step the optimizer only to create its state.
    primings: tuple[Attribute, ...] = ()
    # Where it has no DeviceMesh, `mesh_dim` comes from a group's description, or from the code that calls.
    dimensions_by_description: Mapping[str, str] = field(default_factory=dict)
    dimensions_by_caller: Mapping[Code, str] = field(default_factory=dict)
