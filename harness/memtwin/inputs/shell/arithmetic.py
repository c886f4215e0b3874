"""The shell's whole-number arithmetic. Python's parser builds the tree, and only these operators are followed."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

_LONGEST = 2000
_SPELLINGS = {r"&&": " and ", r"\|\|": " or ", r"!(?!=)": " not ", r"\b10#": "", r"\b0+(?=[0-9])": "", r"\s+": " "}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*) *([-+*/%]?)=(?!=)(.*)")
_STEP = re.compile(r"([A-Za-z_]\w*) *(\+\+|--)|(\+\+|--) *([A-Za-z_]\w*)")
_CHOICE = re.compile(r"([^?]*)\?([^?:]*):(.*)")


def _divide(left: int, right: int) -> int:
    """Towards zero."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda left, right: pow(left, right, 2**64),
    ast.LShift: lambda left, right: left << right % 64,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(text: str, read: Callable[[str], str], write: Callable[[str, str], None]) -> int | None:
    """None where the text, or a variable in it, is no expression of whole numbers."""

    def value(node: ast.AST) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return whole(read(name))
            case ast.UnaryOp(sign, operand):
                return int(_OPERATORS[type(sign)](value(operand)))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return (int(_OPERATORS[type(sign)](value(left), value(right))) + 2**63) % 2**64 - 2**63
            case ast.BoolOp(sign, operands):
                return int((all if isinstance(sign, ast.And) else any)(map(value, operands)))
        raise ValueError(text)

    def whole(expression: str) -> int:
        if len(expression) > _LONGEST:
            raise ValueError(expression)
        for spelling, python in _SPELLINGS.items():
            expression = re.sub(spelling, python, expression).strip()
        if step := _STEP.fullmatch(expression):
            expression = f"{step[1] or step[4]} {(step[2] or step[3])[0]}= 1"
        if assignment := _ASSIGNMENT.fullmatch(expression):
            name, sign, right = assignment.groups()
            number = whole(f"{name} {sign} {whole(right)}" if sign else right)
            write(name, str(number))
            return number
        if choice := _CHOICE.fullmatch(expression):
            return whole(choice[2] if whole(choice[1]) else choice[3])
        return value(ast.parse(expression, mode="eval").body)

    try:
        return [whole(part) for part in text.split(",")][-1]
    except (ValueError, SyntaxError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return None
