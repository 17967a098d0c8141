import importlib

import pytest

from commtrace.capture.compat.manifest import FakePipelines, FakeTensors
from commtrace.capture.compat.pieces import Piece
from commtrace.capture.fake_pieces import warn_of_missing

PIECES = [
    (part, piece)
    for part in (FakePipelines, FakeTensors)
    for piece in vars(part).values()
    if isinstance(piece, Piece)
]


@pytest.mark.parametrize(("part", "piece"), PIECES, ids=[str(piece) for _, piece in PIECES])
def test_this_torch_has_each_piece_and_one_that_is_missing_is_named(part, piece, monkeypatch, capsys):
    importlib.import_module(piece.module)
    if not piece.is_expected():
        pytest.skip("it comes with a later torch")
    warn_of_missing(part)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(piece, "name", f"{piece.name}_renamed")
    warn_of_missing(part)
    warning = capsys.readouterr().err
    assert part.loss in warning and piece.name in warning
