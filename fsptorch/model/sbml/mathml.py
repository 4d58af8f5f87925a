"""SBML's formulas as this package's expressions."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import libsbml as sb

from fsptorch.errors import InputError
from fsptorch.model.expression import MAX_LENGTH

AVOGADRO = 6.02214179e23  # As SBML fixes it.
_JOINED = {sb.AST_PLUS: (" + ", "0"), sb.AST_TIMES: (" * ", "1")}
_COMPARED = {
    sb.AST_RELATIONAL_LT: " < ",
    sb.AST_RELATIONAL_LEQ: " <= ",
    sb.AST_RELATIONAL_GT: " > ",
    sb.AST_RELATIONAL_GEQ: " >= ",
    sb.AST_RELATIONAL_EQ: " == ",
    sb.AST_RELATIONAL_NEQ: " != ",
}
_FORMS = {
    (sb.AST_MINUS, 1): "(-{0})",
    (sb.AST_MINUS, 2): "({0} - {1})",
    (sb.AST_DIVIDE, 2): "({0} / {1})",
    (sb.AST_POWER, 2): "({0}^{1})",
    (sb.AST_FUNCTION_POWER, 2): "({0}^{1})",
    (sb.AST_FUNCTION_ROOT, 1): "sqrt({0})",
    (sb.AST_FUNCTION_ROOT, 2): "({1}^(1 / {0}))",
    (sb.AST_FUNCTION_LN, 1): "ln({0})",
    (sb.AST_FUNCTION_LOG, 1): "log10({0})",
    (sb.AST_FUNCTION_LOG, 2): "(ln({1}) / ln({0}))",
    (sb.AST_FUNCTION_EXP, 1): "exp({0})",
    (sb.AST_FUNCTION_ABS, 1): "abs({0})",
    (sb.AST_FUNCTION_FLOOR, 1): "floor({0})",
    (sb.AST_FUNCTION_CEILING, 1): "ceil({0})",
    (sb.AST_FUNCTION_SIN, 1): "sin({0})",
    (sb.AST_FUNCTION_COS, 1): "cos({0})",
    (sb.AST_FUNCTION_TAN, 1): "(sin({0}) / cos({0}))",
    (sb.AST_FUNCTION_SINH, 1): "((exp({0}) - exp(-{0})) / 2)",
    (sb.AST_FUNCTION_COSH, 1): "((exp({0}) + exp(-{0})) / 2)",
    (sb.AST_FUNCTION_TANH, 1): "tanh({0})",
    (sb.AST_LOGICAL_NOT, 1): "({0} == 0)",
    (sb.AST_LOGICAL_IMPLIES, 2): "max({0} == 0, {1} != 0)",
    (sb.AST_CONSTANT_TRUE, 0): "1",
    (sb.AST_CONSTANT_FALSE, 0): "0",
    (sb.AST_CONSTANT_E, 0): repr(math.e),
    (sb.AST_CONSTANT_PI, 0): repr(math.pi),
    (sb.AST_NAME_AVOGADRO, 0): repr(AVOGADRO),
    (sb.AST_NAME_TIME, 0): "t",
}


def children(node: Any) -> list[Any]:
    """Its arguments."""
    return [node.getChild(i) for i in range(node.getNumChildren())]


def inlined(node: Any, functions: Mapping[str, Any], depth: int = 0) -> Any:
    """A copy in which each call of one of the model's functions is replaced by its body."""
    if node is None:
        raise InputError("its formula is missing.")
    if depth > 150:
        raise InputError("its formula is nested too deeply, or a function calls itself.")
    parts = [inlined(child, functions, depth + 1) for child in children(node)]
    if node.getType() != sb.AST_FUNCTION:
        return _with(node, parts)
    function = functions.get(node.getName())
    if function is None or function.getBody() is None or function.getNumArguments() != len(parts):
        raise InputError(
            f'the function "{node.getName()}" is not defined for {len(parts)} argument(s).'
        )
    given = {function.getArgument(i).getName(): part for i, part in enumerate(parts)}

    return substituted(inlined(function.getBody(), functions, depth + 1), given.get)


def substituted(node: Any, formula: Callable[[str], Any]) -> Any:
    """A copy in which each identifier that has a formula is replaced by it."""

    def filled(part: Any) -> Any:
        own = formula(part.getName()) if part.getType() == sb.AST_NAME else None
        return _with(part, [*map(filled, children(part))]) if own is None else own

    found = filled(node)
    if len(sb.formulaToL3String(found)) > MAX_LENGTH:
        raise InputError(f"its formula is longer than {MAX_LENGTH} characters.")
    return found


def _with(node: Any, parts: list[Any]) -> Any:
    """A copy with other arguments. A node owns its children, so those are copied too."""
    copy = node.deepCopy()
    for i, part in enumerate(parts):
        copy.replaceChild(i, part.deepCopy(), True)
    return copy


def names_in(node: Any) -> set[str]:
    """The identifiers that it reads."""
    own = {node.getName()} if node.getType() == sb.AST_NAME else set()
    return own.union(*map(names_in, children(node)))


def written(node: Any, symbol: Callable[[str], str]) -> str:
    """As text that can stand anywhere in a formula. `symbol` gives that of an identifier."""
    kind, parts = node.getType(), [written(child, symbol) for child in children(node)]
    if node.isNumber():
        if not math.isfinite(node.getValue()):
            raise InputError(f"the number {node.getValue()} is not supported.")
        return f"{node.getValue():.15g}" if node.getValue() >= 0 else f"({node.getValue():.15g})"
    if kind == sb.AST_NAME:
        return symbol(node.getName())
    if kind in _JOINED:
        return f"({_JOINED[kind][0].join(parts) or _JOINED[kind][1]})"
    if kind in _COMPARED and len(parts) > 1:
        return f"({_COMPARED[kind].join(parts)})"
    if kind in (sb.AST_FUNCTION_MIN, sb.AST_FUNCTION_MAX) and parts:
        extreme = "min" if kind == sb.AST_FUNCTION_MIN else "max"
        return f"{extreme}({', '.join(parts)})" if len(parts) > 1 else parts[0]
    if kind in (sb.AST_LOGICAL_AND, sb.AST_LOGICAL_OR, sb.AST_LOGICAL_XOR):
        true = f"({' + '.join(f'({part} != 0)' for part in parts) or 0})"
        forms = {
            sb.AST_LOGICAL_AND: f"({true} == {len(parts)})",
            sb.AST_LOGICAL_OR: f"({true} > 0)",
        }
        return forms.get(kind, f"({true} - 2 * floor({true} / 2))")
    if kind == sb.AST_FUNCTION_PIECEWISE and parts:
        # Where no piece holds the value is undefined, which a solve reports if it gets there.
        parts += ["(0 / 0)"] * (len(parts) % 2 == 0)
        return f"piecewise({', '.join(parts)})" if len(parts) > 1 else parts[0]
    if (kind, len(parts)) in _FORMS:
        return _FORMS[kind, len(parts)].format(*parts)
    name = {sb.AST_FUNCTION_DELAY: "delay", sb.AST_FUNCTION_RATE_OF: "rateOf"}.get(
        kind, node.getName()
    )
    raise InputError(
        f'"{name or sb.formulaToL3String(node)}" with {len(parts)} argument(s) is not supported.'
    )


def split(
    node: Any, backward: Callable[[Any], bool], symbol: Callable[[str], str]
) -> tuple[str, str] | None:
    """Two texts whose difference it is, if it subtracts terms that are `backward`."""
    kind, parts = node.getType(), children(node)
    if kind in (sb.AST_PLUS, sb.AST_MINUS):
        ahead, back = list[str](), list[str]()
        for sign, term in _terms(node, 1):
            if halves := split(term, backward, symbol):
                ahead.append(halves[sign < 0])
                back.append(halves[sign > 0])
            elif sign < 0 and backward(term):
                back.append(written(term, symbol))
            else:
                ahead.append("-" * (sign < 0) + written(term, symbol))
        return (f"({' + '.join(ahead) or 0})", f"({' + '.join(back)})") if back else None
    factors = {sb.AST_TIMES: parts, sb.AST_DIVIDE: parts[:1]}.get(kind, [])
    for i, part in enumerate(factors):
        if halves := split(part, backward, symbol):
            texts = [written(each, symbol) for each in parts]
            join = " * " if kind == sb.AST_TIMES else " / "
            one, other = (f"({join.join([*texts[:i], half, *texts[i + 1 :]])})" for half in halves)
            return one, other
    return None


def _terms(node: Any, sign: int) -> Iterator[tuple[int, Any]]:
    parts = children(node)
    if node.getType() not in (sb.AST_PLUS, sb.AST_MINUS):
        yield sign, node
        return
    for i, part in enumerate(parts):
        subtracted = node.getType() == sb.AST_MINUS and i == len(parts) - 1
        yield from _terms(part, -sign if subtracted else sign)
