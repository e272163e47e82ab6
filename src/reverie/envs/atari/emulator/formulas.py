"""A game's rules are formulas over its RAM. They are turned into a program for a small stack machine.

A formula is a Python expression of whole numbers, `ram[0x80]` to `ram[0xFF]`, the `VARIABLES`, the
`BYTE_FUNCTIONS`, `bit(n, byte)`, `min`, `max`, and `bcd` and `decimal`, which join digits, highest first.
The rules are worked out after every frame, in the order of `DEFAULTS`. Until its turn a variable has the last
frame's value. `gain` is the change of `score`, and `memory` keeps whatever else the next frame needs.
"""

import ast
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from .portable import compiled, inlined, int64
from .records import Console, Game

VARIABLES = ("score", "gain", "lives", "over", "reward", "memory")
SCORE, GAIN, LIVES, OVER, REWARD, MEMORY = range(6)
DEFAULTS = {"lives": "0", "over": "0", "reward": "gain", "memory": "0"}

BYTE_FUNCTIONS: dict[str, Callable[[int], int]] = {
    "high": lambda byte: byte >> 4,
    "low": lambda byte: byte & 15,
    "pair": lambda byte: 10 * (byte >> 4) + (byte & 15),
    "signed": lambda byte: (byte ^ 0x80) - 0x80,
    # These games show a blank, or a knock-out, as a special value.
    "digit": lambda byte: 0 if byte & 15 == 10 else byte & 15,
    "alien_digit": lambda byte: 0 if byte == 0x80 else byte // 8,
    "river_digit": lambda byte: byte // 8 if byte in range(0, 80, 8) else 0,
    "punches": lambda byte: 100 if byte == 0xC0 else 10 * (byte >> 4) + (byte & 15),
}

Code = IntEnum("Code", "NUMBER RAM GET SET LOOK_UP CHOOSE ADD SUBTRACT MULTIPLY DIVIDE REMAINDER EQUAL LESS")
Program = list[tuple[Code, int]]

_ARITHMETIC = {
    ast.Add: Code.ADD,
    ast.Sub: Code.SUBTRACT,
    ast.Mult: Code.MULTIPLY,
    ast.FloorDiv: Code.DIVIDE,
    ast.Mod: Code.REMAINDER,
    ast.Eq: Code.EQUAL,
    ast.Lt: Code.LESS,
}
# The rest of the language, in terms of the above.
_SPELLED_OUT = {
    ast.NotEq: "({0} == {1}) == 0",
    ast.Gt: "{1} < {0}",
    ast.GtE: "({0} < {1}) == 0",
    ast.LtE: "({1} < {0}) == 0",
    ast.And: "{1} if {0} else 0",
    ast.Or: "1 if {0} else {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{1} if {0} < {1} else {0}",
}


def install_rules(game: Game, rules: dict[str, str]) -> None:
    formulas = {"gain": f"({rules['score']}) - score", "score": "score + gain"}
    formulas |= {name: rules.get(name, default) for name, default in DEFAULTS.items()}
    program: Program = []
    for name, formula in formulas.items():
        program += [*_translate_text(formula), (Code.SET, VARIABLES.index(name))]
    game["program"][: 2 * len(program)] = np.ravel(program)
    game["program_length"] = len(program)
    game["byte_functions"] = [function(byte) for function in BYTE_FUNCTIONS.values() for byte in range(256)]


def _translate_text(formula: str, *parts: ast.expr) -> Program:
    text = formula.format(*(f"({ast.unparse(part)})" for part in parts))
    return _translate(ast.parse(text, mode="eval").body)


def _translate(node: ast.expr) -> Program:
    match node:
        case ast.Constant(int(number)):
            return [(Code.NUMBER, number)]
        case ast.Name(name):
            return [(Code.GET, VARIABLES.index(name))]
        case ast.Subscript(ast.Name("ram"), ast.Constant(int(address))):
            return [(Code.RAM, address - 0x80)]
        case ast.UnaryOp(ast.USub(), operand):
            return _translate_text("0 - {0}", operand)
        case ast.IfExp(test, body, otherwise):
            return [*_translate(test), *_translate(body), *_translate(otherwise), (Code.CHOOSE, 0)]
        case ast.BoolOp(operator, [*others, last]):
            first = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
            return _translate_text(_SPELLED_OUT[type(operator)], first, last)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            if type(sign) in _SPELLED_OUT:
                return _translate_text(_SPELLED_OUT[type(sign)], left, right)
            return [*_translate(left), *_translate(right), (_ARITHMETIC[type(sign)], 0)]
        case ast.Call(ast.Name(name), arguments):
            return _translate_call(name, arguments)
    raise ValueError(f"A game's rule cannot hold {ast.unparse(node)}.")


def _translate_call(name: str, arguments: list[ast.expr]) -> Program:
    if name in BYTE_FUNCTIONS:
        return [*_translate(arguments[0]), (Code.LOOK_UP, 256 * list(BYTE_FUNCTIONS).index(name))]
    if name == "bit":
        return _translate_text(f"{{0}} // {1 << ast.literal_eval(arguments[0])} % 2", arguments[1])
    if name not in ("bcd", "decimal"):
        return _translate_text(_SPELLED_OUT[name], *arguments)
    base, digit = (100, "pair({0})") if name == "bcd" else (10, "{0}")
    program = _translate_text(digit, arguments[0])
    for argument in arguments[1:]:
        program += [(Code.NUMBER, base), (Code.MULTIPLY, 0), *_translate_text(digit, argument), (Code.ADD, 0)]
    return program


@compiled
def apply_rules(console: Console, game: Game) -> None:
    operands = console.operands
    top = 0
    for index in range(game.program_length):
        code = int64(game.program[2 * index])
        argument = int64(game.program[2 * index + 1])
        if code == Code.NUMBER:
            top += 1
            operands[top] = argument
        elif code == Code.RAM:
            top += 1
            operands[top] = console.ram[argument]
        elif code == Code.GET:
            top += 1
            operands[top] = console.variables[argument]
        elif code == Code.SET:
            console.variables[argument] = operands[top]
            top -= 1
        elif code == Code.LOOK_UP:
            operands[top] = game.byte_functions[argument + (int64(operands[top]) & 0xFF)]
        elif code == Code.CHOOSE:
            top -= 2
            operands[top] = operands[top + 1] if operands[top] else operands[top + 2]
        else:
            top -= 1
            operands[top] = _combine(code, int64(operands[top]), int64(operands[top + 1]))


@inlined
def _combine(code: int, left: int, right: int) -> int:
    if code == Code.ADD:
        return left + right
    if code == Code.SUBTRACT:
        return left - right
    if code == Code.MULTIPLY:
        return left * right
    if code == Code.DIVIDE:
        return left // right
    if code == Code.REMAINDER:
        return left % right
    if code == Code.EQUAL:
        return 1 if left == right else 0
    return 1 if left < right else 0
