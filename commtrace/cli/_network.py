"""The options that name a network, which several commands take."""

import argparse

from commtrace.analysis.network.model import Network
from commtrace.analysis.network.sources import PRESETS, load_network
from commtrace.errors import CommtraceError


def add_network_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network",
        metavar="NAME|PATH",
        help=f"{', '.join(PRESETS)}; a file from bench --save-network; nccl-tests' output; or a run",
    )
    parser.add_argument(
        "--link", metavar="RATE", help="each rank's link to other hosts, such as 400Gbit or 50GB/s"
    )


def network_of(arguments: argparse.Namespace) -> Network | None:
    if arguments.network is not None:
        return load_network(arguments.network, arguments.link)
    if arguments.link is not None:
        raise CommtraceError("--link changes a network, so it needs --network; a run's folder can be one")
    return None
