import argparse

from commtrace.capture.native.loader import load_native


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The library is kept in $COMMTRACE_CACHE, by default ~/.cache/commtrace. Set CXX to pick a compiler."
    )


def execute(arguments: argparse.Namespace) -> int:
    print(load_native().__file__)
    return 0
