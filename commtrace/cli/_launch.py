"""Works with launchers: starts a command's ranks through torchrun, and takes what others insert."""

import argparse
import sys
from collections.abc import Iterator, Sequence

LOCAL_RANK_FLAGS = ("--local_rank", "--local-rank")


def with_command_first(words: list[str]) -> list[str]:
    """DeepSpeed and torch.distributed.launch put the local rank before all arguments, even before `run`."""
    flag, has_value, _ = words[0].partition("=") if words else ("", "", "")
    count = 1 if has_value else 2
    if flag in LOCAL_RANK_FLAGS and words[count : count + 1] == ["run"]:
        return ["run", *words[:count], *words[count + 1 :]]
    return words


def add_process_count(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc-per-node",
        type=_process_count,
        metavar="N",
        help="start N ranks on this host through torchrun; also auto, cpu or gpu",
    )


def torchrun_command(processes: str, words: Sequence[str]) -> list[str]:
    """Runs `commtrace WORDS` on each rank."""
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    return [sys.executable, "-m", *launcher, "-m", "commtrace", *words]


def options_for_ranks(arguments: argparse.Namespace, *left_out: str) -> Iterator[str]:
    """The options that were given, written out again."""
    for name, value in vars(arguments).items():
        if name in ("command", "nproc_per_node", *left_out) or value is None or value is False:
            continue
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            yield flag if item is True else f"{flag}={item}"


def _process_count(text: str) -> str:
    if text in ("auto", "cpu", "gpu", "xpu") or (text.isdecimal() and int(text) > 0):
        return text
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of processes")
