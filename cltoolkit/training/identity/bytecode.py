"""Read a function's code: its digest, the outside names that it reads, and those that it writes.

The digest comes from the bytecode, which is what really runs. It leaves out comments, docstrings,
line numbers and the names of local variables.
"""

import ast
import dis
import inspect
import sys
import textwrap
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from cltoolkit.base.keys import key_of

Chain = tuple[str, ...]  # a global or closure variable, and the attributes or keys taken from it

_LOADS_OF_NAMES = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_MUTATORS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
)


class Reading(NamedTuple):
    chains: list[Chain]
    imports: list[str]  # the modules that it imports, with a dot for each level of a relative one
    # What it changes: "name" for a variable, "self.name" for an attribute of its own object, and
    # ".name" for one of any other.
    written: set[str]


@cache
def digests(code: CodeType) -> str:
    """Return Python's version, the bytecode's digest, and the source's if it can be found."""
    words = [sys.implementation.cache_tag, _digest_of(_normalised(code))]
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return " ".join(words)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return " ".join([*words, _digest_of(ast.unparse(tree))])


def _digest_of(value: Any) -> str:
    return f"{key_of(repr(value)):016x}"


def _normalised(code: CodeType) -> list[Any]:
    kept = _instructions(code)
    offsets = [instruction.offset for instruction in kept]

    def argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasconst:
            return _constant(code.co_consts[instruction.arg or 0])
        if instruction.opcode in dis.hasjrel:
            return bisect_left(offsets, instruction.argval)
        return instruction.argval if instruction.opcode in dis.hasname else instruction.arg

    named_arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [named_arguments, code.co_freevars, *((one.opname, argument(one)) for one in kept)]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname not in _WITHOUT_EFFECT]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _normalised(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


@cache
def read(code: CodeType) -> Reading:
    reading = Reading([], [], set())
    for inner, closure in _with_nested(code, set(code.co_freevars)):
        instructions = _instructions(inner)
        reading.chains.extend(_chains(instructions, closure))
        reading.imports.extend(_imports(instructions))
        written = set(_written(instructions, closure))
        if code.co_name == "__init__":  # which sets an object up, and does not change it
            written = {name for name in written if "." not in name}
        reading.written.update(written)
    return reading


def _with_nested(code: CodeType, closure: set[str]) -> Iterator[tuple[CodeType, set[str]]]:
    """Yield the code and all inside it, each with its variables of the outermost's closure."""
    yield code, closure
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_nested(inner, closure & set(inner.co_freevars))


def _is_outside_name(instruction: dis.Instruction, closure: set[str]) -> bool:
    is_of_closure = instruction.opname == "LOAD_DEREF" and instruction.argval in closure
    return is_of_closure or instruction.opname in _LOADS_OF_NAMES


def _chains(instructions: list[dis.Instruction], closure: set[str]) -> Iterator[Chain]:
    for place, instruction in enumerate(instructions):
        if _is_outside_name(instruction, closure):
            yield instruction.argval, *_taken_from(instructions, place + 1)


def _taken_from(instructions: list[dis.Instruction], place: int) -> Iterator[str]:
    """Yield the attributes and the constant keys that follow each other from `place` on."""
    while place + 1 < len(instructions):
        one, following = instructions[place : place + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        is_key = one.opname == "LOAD_CONST" and isinstance(one.argval, str) and is_subscript
        if not is_key and one.opname not in _LOADS_OF_ATTRIBUTES:
            return
        yield one.argval
        place += 1 + is_key


def _imports(instructions: list[dis.Instruction]) -> Iterator[str]:
    for place, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, names = (one.argval for one in instructions[place - 2 : place])
            module = "." * level + instruction.argval
            yield module
            yield from (f"{module}{'.' * bool(instruction.argval)}{name}" for name in names or ())


def _written(instructions: list[dis.Instruction], closure: set[str]) -> Iterator[str]:
    """The parts of an expression such as `log.rows[key].append` all start at one column."""
    last_at: dict[Any, str] = {}
    holder_at: dict[Any, str] = {}  # "self" or "", for the next attribute of that expression
    for one in instructions:
        start = one.positions and (one.positions.lineno, one.positions.col_offset)
        name = one.argval
        is_attribute = one.opname in _LOADS_OF_ATTRIBUTES
        is_mutator = is_attribute and (name in _MUTATORS or _is_in_place_method(one))
        if one.opname == "STORE_GLOBAL" or (one.opname == "STORE_DEREF" and name in closure):
            yield name
        elif one.opname == "STORE_ATTR":
            yield f"{holder_at.get(start, '')}.{name}"
        elif is_mutator or one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            yield from [last_at[start]] if start in last_at else []
        elif _is_outside_name(one, closure):
            last_at[start] = name
            holder_at[start] = ""
        elif is_attribute:
            last_at[start] = f"{holder_at.get(start, '')}.{name}"
            if not _is_augmented(one, instructions):
                holder_at[start] = ""
        elif one.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and name == "self":
            holder_at[start] = "self"


def _is_augmented(load: dis.Instruction, instructions: list[dis.Instruction]) -> bool:
    """Return whether an attribute is loaded to be stored again, as in `self.count += 1`."""
    return any(
        one.opname == "STORE_ATTR" and one.positions == load.positions for one in instructions
    )


def _is_in_place_method(instruction: dis.Instruction) -> bool:
    """Return whether it loads a method such as `mul_` to call it. `args.lambda_` is only read."""
    is_called = instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
    return is_called and instruction.argval[-1] == "_" != instruction.argval[0]
