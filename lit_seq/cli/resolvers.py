"""The resolvers of the configs. ``lit_seq.calc`` evaluates arithmetic without ``eval``."""

import ast
import math

import simpleeval  # type: ignore[import-untyped]
from omegaconf import OmegaConf

from lit_seq.core.urls import is_url

_MAX_TEXT_LENGTH = 500
_MAX_POWER_BITS = 1024
_ARITHMETIC_OPERATORS = (ast.UAdd, ast.USub, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_COMPOUND_NODES = (ast.UnaryOp, ast.BinOp, ast.Compare, ast.IfExp, ast.Call)
_FUNCTIONS = {function.__name__: function for function in (abs, min, max, math.ceil, math.floor, math.sqrt)}
_FUNCTIONS["round"] = lambda number: round(number)  # a large negative `ndigits` would not terminate


def register_resolvers() -> None:
    """Enable ``${lit_seq.calc:'2 * ${model.width}'}`` in every config. This is idempotent."""
    if not OmegaConf.has_resolver("lit_seq.calc"):
        OmegaConf.register_new_resolver("lit_seq.calc", evaluate_expression)
        OmegaConf.register_new_resolver("lit_seq.local_dir", lambda path: "." if is_url(path) else path)


def evaluate_expression(expression: str | float) -> float:
    """Return the value of ``expression``: numbers, arithmetic, comparisons, conditionals and math functions.

    >>> evaluate_expression("max(2 ** 12 // 3, 8) if 1 < 2 else -1")
    1365

    Raises:
        ValueError: The expression is too long, uses other syntax, or has no value.
    """
    text = str(expression).strip()
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"lit_seq.calc takes at most {_MAX_TEXT_LENGTH} characters, got {len(text):,}.")
    operators = {key: simpleeval.DEFAULT_OPERATORS[key] for key in _ARITHMETIC_OPERATORS + _COMPARISONS}
    evaluator = simpleeval.SimpleEval(operators | {ast.Pow: _compute_power}, _FUNCTIONS)
    evaluator.nodes = {node_type: evaluator.nodes[node_type] for node_type in _COMPOUND_NODES}
    evaluator.nodes |= {ast.Constant: _parse_number, ast.Name: _parse_number}
    try:
        # simpleeval's parser would accept statements, and ignore all but the first.
        value: float = evaluator.eval(text, ast.parse(text, mode="eval").body)
    except (simpleeval.InvalidExpression, KeyError) as error:  # an unsupported comparison raises KeyError
        raise ValueError(
            f"lit_seq.calc: {getattr(error, 'name', text)} is not arithmetic. Use numbers, ${{other.keys}}, "
            f"+ - * / // % **, comparisons, `a if b else c`, and {', '.join(_FUNCTIONS)}."
        ) from None
    except (SyntaxError, ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"lit_seq.calc cannot evaluate {text!r}: {error}") from None
    return value


def _parse_number(node: ast.expr) -> float | None:
    """Return a numeric literal or None. simpleeval's handlers would also return strings and functions."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float | None):
        return node.value
    raise simpleeval.NameNotDefined(ast.unparse(node), "")


def _compute_power(base: float, exponent: float) -> float:
    """Limit the result. simpleeval limits only the operands, and computes ``4000000 ** 4000000``."""
    if base and exponent * math.log2(abs(base)) > _MAX_POWER_BITS:
        raise OverflowError(f"a power must be at most 2 ** {_MAX_POWER_BITS}")
    return base**exponent if isinstance(exponent, int) else math.pow(base, exponent)
