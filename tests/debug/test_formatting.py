import pytest
import torch
from torch.utils._dtype_abbrs import dtype_abbrs

from commtrace import CommtraceError
from commtrace.debug import internals
from commtrace.debug.formatting import abbreviate, format_value


def test_every_dtype_has_its_own_abbreviation():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert len({abbreviate(dtype) for dtype in dtypes}) == len(dtypes) > 30
    assert (abbreviate(torch.quint8), abbreviate(torch.int4)) == ("qu8", "i4")


def test_abbreviations_are_the_ones_that_torch_uses():
    settled = {dtype: text for dtype, text in dtype_abbrs.items() if dtype != torch.bits16}  # b16 in 2.11
    assert {dtype: abbreviate(dtype) for dtype in settled} == settled


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (torch.ones(()), "t: f32[]"),
        ([torch.ones(2), None, "a"], "['t: f32[2]', None, 'a']"),
        ((slice(torch.tensor(1), None), ...), "(slice('t: i64[]', None, None), Ellipsis)"),
        ({"k": (torch.ones(1, dtype=torch.bool),)}, "{'k': ('t: b8[1]',)}"),
        (torch.Size([2, 3]), "torch.Size([2, 3])"),
        ("two\nlines", r"'two\nlines'"),
        (torch.device("cpu"), "cpu"),
        (torch.eye(2).to_sparse(), "t: f32[2, 2]"),
        (torch.nn.UninitializedParameter(), "t: f32[?]"),
    ],
    ids=range(9),
)
def test_a_value_takes_one_line(value, text):
    assert format_value(value) == text


def test_an_unknown_object_is_named_and_not_printed():
    class Loud:
        def __repr__(self):
            raise AssertionError("printed")

    assert format_value([Loud()]) == "[<Loud>]"


def test_a_long_list_is_cut():
    assert format_value(list(range(1000))).endswith(" 98, 99, ... 900 more]")


def test_a_container_that_cannot_be_read_is_named():
    class Unready(list):
        def __iter__(self):
            raise AttributeError

    assert format_value(Unready()) == "<Unready>"


def test_a_list_that_holds_itself_ends():
    loop = []
    loop.append(loop)
    assert format_value(loop).strip("[]") == "..."


def test_a_missing_private_name_is_reported_with_the_torch_version():
    with pytest.raises(CommtraceError) as error:
        internals._find("torch._C:_gone")
    assert f"torch {torch.__version__} has no torch._C._gone" in str(error.value)
