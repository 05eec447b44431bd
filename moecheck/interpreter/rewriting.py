"""Rewriting a kernel's source so that Python runs it as Triton's compiler reads it.

Python has no hook for assignment, `and`, `or`, `not` or a conditional expression, and the compiler gives each a meaning
of its own on tensors. Each becomes a call into `syntax`, with the line numbers kept:

    a and load(p)    →    syntax.both(lambda: a, lambda: syntax.callee(load)(p))
"""

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter as stock

from moecheck.interpreter import syntax

_SYNTAX = "_moecheck_syntax"  # a variable of the closure, so that the kernel's module gains no name


def install() -> None:
    stock.InterpretedFunction.rewrite = rewritten


def rewritten(kernel: Any) -> Callable[..., Any]:
    """The compiler reads `kernel.src`, which is not the text of its file if the kernel was generated or edited."""
    return _rewritten(kernel.fn, getattr(kernel, "src", None))


@functools.cache
def _rewritten(function: Any, source: str | None) -> Callable[..., Any]:
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:  # made at run time, with no file
        lines, first_line = [], 1
    if source:
        decorators = next((at for at, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
        lines, first_line = source.splitlines(keepends=True), function.__code__.co_firstlineno + decorators
    if not lines:
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_SYNTAX] = types.CellType(syntax)

    # The definition goes inside a function whose parameters are the variables of its closure.
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    definition = _parse_definition(lines, first_line)
    definition.name = f"{definition.name} "  # or the name would hide a global of the same name
    rewriter = _Rewriter(_declared_constexpr(definition))
    definition.body = rewriter.rewrite_all(definition.body)
    module.body[0].body = [definition]
    outer = _inner_code(compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"), "outer")
    code = _inner_code(outer, definition.name).replace(co_name=function.__name__)

    closure = tuple(cells[name] for name in code.co_freevars)
    result = types.FunctionType(code, function.__globals__, function.__name__, closure=closure)
    parameters = inspect.signature(function).parameters.values()  # a generated kernel's are only in its signature
    defaulted = [each for each in parameters if each.default is not each.empty]
    result.__defaults__ = tuple(each.default for each in defaulted if each.kind != each.KEYWORD_ONLY)
    result.__kwdefaults__ = {each.name: each.default for each in defaulted if each.kind == each.KEYWORD_ONLY}
    result.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    return result


def _parse_definition(lines: list[str], first_line: int) -> ast.FunctionDef:
    indented = lines[0][0].isspace()
    tree: Any = ast.parse("if True:\n" * indented + "".join(lines))
    definition = tree.body[0].body[0] if indented else tree.body[0]
    return ast.increment_lineno(definition, first_line - 1 - indented)


def _inner_code(code: types.CodeType, name: str) -> types.CodeType:
    return next(each for each in code.co_consts if isinstance(each, types.CodeType) and each.co_name == name)


def _declared_constexpr(definition: ast.FunctionDef) -> set[str]:
    """The names in statements such as `HALF: tl.constexpr = BLOCK // 2`."""
    statements = (node for node in ast.walk(definition) if isinstance(node, ast.AnnAssign))
    return {ast.unparse(node.target) for node in statements if "constexpr" in ast.unparse(node.annotation)}


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(_SYNTAX, ast.Load()), helper, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), arguments[0])


def _deferred(expression: ast.expr) -> ast.Lambda:
    no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    return ast.copy_location(ast.Lambda(no_parameters, expression), expression)


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.Compare:
    if isinstance(op, ast.Is | ast.IsNot):  # to the compiler, `tl.constexpr(None) is None`
        left, right = _call("unwrapped", left), _call("unwrapped", right)
    return ast.Compare(left, [op], [right])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, constexprs: set[str]) -> None:
        self._constexprs = constexprs

    def rewrite_all(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block = ast.Module(statements, [])
        self.generic_visit(block)
        return block.body

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.generic_visit(node)
        return [node, *itertools.chain.from_iterable(map(self._to_tensors, node.targets))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        return [node, *self._to_tensors(node.target)] if node.value else [node]

    def _to_tensors(self, target: ast.expr) -> list[ast.stmt]:
        """`x = syntax.assigned(x)` for each variable that `target` binds."""
        if isinstance(target, ast.Tuple | ast.List):
            return [statement for element in target.elts for statement in self._to_tensors(element)]
        if not isinstance(target, ast.Name) or target.id in self._constexprs:
            return []
        value = _call("assigned", ast.copy_location(ast.Name(target.id, ast.Load()), target))
        return [ast.copy_location(ast.Assign([target], value), target)]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call("callee", node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        return _call("value_of", node.value) if node.attr == "value" and isinstance(node.ctx, ast.Load) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return _call("both" if isinstance(node.op, ast.And) else "either", *map(_deferred, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        links = zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
        comparisons = [ast.copy_location(_comparison(left, op, right), node) for op, (left, right) in links]
        return comparisons[0] if len(comparisons) == 1 else _call("both", *map(_deferred, comparisons))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call("chosen", node.test, _deferred(node.body), _deferred(node.orelse))
