"""Reads a pickle that holds only plain data.

`pickle.Unpickler` can be kept from running code, but a few bytes still make it allocate gigabytes for its
memo, or overflow the C stack while it hashes a nested tuple. So this reads the opcodes for plain data itself,
with tuples as lists and only text as keys. It has no way to import or call anything.
"""

import pickle
import struct
from typing import Any

MAX_OPCODES = 8_000_000

_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_NUMBERS = {
    pickle.BININT1[0]: struct.Struct("<B"),
    pickle.BININT2[0]: struct.Struct("<H"),
    pickle.BININT[0]: struct.Struct("<i"),
    pickle.BINFLOAT[0]: struct.Struct(">d"),
}
_LONG_PLACE = struct.Struct("<I")
# Opcodes with a count of so many bytes after them: a length, or a place in the memo.
_TEXTS = {pickle.SHORT_BINUNICODE[0]: 1, pickle.BINUNICODE[0]: 4, pickle.BINUNICODE8[0]: 8}
_PUTS = {pickle.BINPUT[0]: 1, pickle.LONG_BINPUT[0]: 4}
_SKIPPED = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_EMPTY_LISTS = pickle.EMPTY_LIST + pickle.EMPTY_TUPLE
_BINGET, _LONG_BINGET, _MEMOIZE, _LONG1 = pickle.BINGET + pickle.LONG_BINGET + pickle.MEMOIZE + pickle.LONG1
_MARK, _TUPLE, _EMPTY_DICT, _STOP = pickle.MARK + pickle.TUPLE + pickle.EMPTY_DICT + pickle.STOP
_APPEND, _APPENDS, _SETITEM, _SETITEMS = pickle.APPEND + pickle.APPENDS + pickle.SETITEM + pickle.SETITEMS
_RUN_CODE = (
    pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.INST + pickle.OBJ + pickle.REDUCE + pickle.BUILD
) + (pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.BINPERSID)


def loads(data: bytes) -> Any:
    """Raises a ValueError whose words follow "it"."""
    try:
        return _run(data)
    except (IndexError, KeyError, TypeError, AttributeError, struct.error):
        fault = "damaged" if data.endswith(pickle.STOP) else "cut off"
        raise ValueError(f"is {fault}") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push, at = stack.append, 0
    for _ in range(MAX_OPCODES):
        opcode = data[at]
        at += 1
        # The commonest come first.
        if opcode == _BINGET:
            push(memo[data[at]])
            at += 1
        elif opcode == _LONG_BINGET:
            push(memo[_LONG_PLACE.unpack_from(data, at)[0]])
            at += 4
        elif opcode == _MARK:
            marks.append(len(stack))
        elif number := _NUMBERS.get(opcode):
            push(number.unpack_from(data, at)[0])
            at += number.size
        elif opcode in (_APPENDS, _SETITEMS, _APPEND, _SETITEM):
            first = -1 if opcode == _APPEND else -2 if opcode == _SETITEM else marks.pop()
            items = stack[first:]
            del stack[first:]
            if opcode in (_APPENDS, _APPEND):
                stack[-1].extend(items)
            else:
                stack[-1].update(_pairs(items))
        elif opcode in _EMPTY_LISTS:
            push([])
        elif opcode == _EMPTY_DICT:
            push({})
        elif opcode in _CONSTANTS:
            push(_CONSTANTS[opcode])
        elif opcode == _LONG1:
            start, at = at + 1, at + 1 + data[at]
            push(int.from_bytes(data[start:at], "little", signed=True))
        elif width := _PUTS.get(opcode):
            memo[int.from_bytes(data[at : at + width], "little")] = stack[-1]
            at += width
        elif opcode == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif width := _TEXTS.get(opcode):
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            push(data[start:at].decode(errors="backslashreplace"))
        elif opcode in _TUPLES or opcode == _TUPLE:
            first = marks.pop() if opcode == _TUPLE else -_TUPLES[opcode]
            stack[first:] = [stack[first:]]
        elif opcode in _SKIPPED:
            at += _SKIPPED[opcode]
        elif opcode == _STOP:
            return stack.pop()
        elif opcode in _RUN_CODE:
            raise ValueError("asks to run code, which a dump never does, so it was refused and nothing ran")
        else:
            raise ValueError(
                f"is damaged, or is not plain data in pickle protocol 2 or later (byte {at - 1:,})"
            )
    raise ValueError(f"is too large: it has more than {MAX_OPCODES:,} pickle opcodes")


def _pairs(items: list[Any]) -> list[tuple[str, Any]]:
    """Numbers can be chosen to collide in a dict. A dump's keys are text, so any others are left out."""
    return [
        (items[place], items[place + 1]) for place in range(0, len(items), 2) if type(items[place]) is str
    ]
