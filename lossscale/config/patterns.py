"""Regular expressions from a file, matched in a time that no expression can make exponential.

`re` tries one way of matching after another, and `(\\w+/?)+bias` has billions of ways to fail on a short path. Such an
expression is run here on all positions of the text at once. A set of positions is an int, with a bit for each.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable
from re import _compiler, _parser  # type: ignore[attr-defined]  # `re` has no public syntax tree
from typing import Any

Node = tuple[Any, Any]  # an operation and its argument, as `re` parses them

_LONG_PATH = 100
_FEW_WAYS = 50_000  # up to this many, `re` is the faster
_CHARACTERS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_LOOKAROUNDS = ("ASSERT", "ASSERT_NOT")


class Pattern:
    """A regular expression whose three tests mean what they do in `re`.

    Raises:
        re.error: If it is malformed. A test raises it too, on reaching what only backtracking can match in an
            expression that has too many ways to backtrack.
    """

    def __init__(self, source: str) -> None:
        self._compiled = re.compile(source)
        self._tree = _parser.parse(source)
        self._is_simple = _ways(self._tree) <= _FEW_WAYS
        self._compile_node = functools.cache(lambda op, argument, flags: _compile((op, argument), flags))

    def fullmatch(self, text: str) -> bool:
        return bool(self._compiled.fullmatch(text) if self._is_simple else self._ends(text, 1) >> len(text))

    def match(self, text: str) -> bool:
        return bool(self._compiled.match(text) if self._is_simple else self._ends(text, 1))

    def search(self, text: str) -> bool:
        return bool(self._compiled.search(text) if self._is_simple else self._ends(text, (2 << len(text)) - 1))

    def _ends(self, text: str, starts: int) -> int:
        return _Scan(text, self._compile_node).ends(self._tree, starts, self._compiled.flags)


def _compile(node: Node, flags: int) -> re.Pattern[str]:
    return _compiler.compile(_parser.SubPattern(_parser.State(), [node]), flags)


def _ways(nodes: Iterable[Node]) -> float:
    """An upper bound on the ways that `re` may try to match these at one place in a long path."""
    total = 1.0
    for op, argument in nodes:
        if op.name == "BRANCH":
            total *= sum(map(_ways, argument[1]))
        elif op.name in ("SUBPATTERN", *_LOOKAROUNDS):
            total *= _ways(argument[-1])
        elif op.name == "ATOMIC_GROUP":
            total *= _ways(argument)
        elif op.name == "GROUPREF_EXISTS":
            total *= _ways(argument[1]) + _ways(argument[2] or ())
        elif op.name in (*_REPEATS, "POSSESSIVE_REPEAT"):
            _, most, body = argument
            is_plain = _ways(body) == 1 and body.getwidth()[0] > 0
            total *= (min(most, _LONG_PATH) + 1) * _ways(body) if is_plain or most <= 1 else math.inf
    return total


class _Scan:
    """Follows the parts of an expression through one text, from a set of starts to the set of ends."""

    def __init__(self, text: str, compile_node: Callable[[Any, Any, int], re.Pattern[str]]) -> None:
        self._text = text
        self._compile_node = compile_node
        self._places: dict[re.Pattern[str], int] = {}
        self._known_ends: dict[tuple[int, int], int] = {}

    def ends(self, nodes: Iterable[Node], positions: int, flags: int) -> int:
        for op, argument in nodes:
            if not positions:
                break
            positions = self._step(op, argument, positions, flags)
        return positions

    def _step(self, op: Any, argument: Any, starts: int, flags: int) -> int:
        if op.name in _CHARACTERS:
            return (starts & self._where(op, argument, flags)) << 1
        if op.name in ("AT", "FAILURE"):
            return starts & self._where(op, argument, flags)
        if op.name == "BRANCH":
            return _union(self.ends(branch, starts, flags) for branch in argument[1])
        if op.name == "SUBPATTERN":
            _, added, removed, body = argument
            inherited = flags & ~re.UNICODE & ~re.ASCII if added & (re.UNICODE | re.ASCII) else flags
            return self.ends(body, starts, (inherited | added) & ~removed)
        if op.name in _REPEATS:
            least, most, body = argument
            return self._repeat(body, least, most, starts, flags)
        if op.name in _LOOKAROUNDS:
            direction, body = argument
            back = body.getwidth()[0] if direction < 0 else 0
            holds = _union(x for x in _each(starts) if x >> back and self._ends_from(body, x >> back, flags))
            return holds if op.name == "ASSERT" else starts & ~holds
        raise re.error("it repeats too much to have a back-reference, an atomic group or a possessive repeat")

    def _where(self, op: Any, argument: Any, flags: int) -> int:
        """The positions at which one character or one anchor matches."""
        node = self._compile_node(op, tuple(argument) if isinstance(argument, list) else argument, flags)
        if node not in self._places:
            self._places[node] = sum(1 << found.start() for found in node.finditer(self._text))
        return self._places[node]

    def _repeat(self, body: Any, least: int, most: int, starts: int, flags: int) -> int:
        op, argument = body[0] if len(body) == 1 else (None, None)
        characters = self._where(op, argument, flags) if op is not None and op.name in _CHARACTERS else None

        def once(positions: int) -> int:
            if characters is not None:  # the usual case, as in .* and \w+, needs no loop
                return (positions & characters) << 1
            return _union(self._ends_from(body, start, flags) for start in _each(positions))

        # More rounds than there are characters add only empty matches, which change nothing.
        rounds = len(self._text) + 1
        for _ in range(min(least, rounds)):
            starts = once(starts)
        reached = new = starts
        for _ in range(min(most - least, rounds)):
            new = once(new) & ~reached
            if not new:
                break
            reached |= new
        return reached

    def _ends_from(self, body: Any, start: int, flags: int) -> int:
        """Remembering these keeps the cost of nested repeats from multiplying."""
        key = id(body), start
        if key not in self._known_ends:
            self._known_ends[key] = self.ends(body, start, flags)
        return self._known_ends[key]


def _each(positions: int) -> Iterable[int]:
    while positions:
        lowest = positions & -positions
        yield lowest
        positions ^= lowest


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
