"""Leaves out the turns of a template's inner loops that do nothing, so that its text is the same and costs less.

Gemma 4's and gpt-oss's templates search the whole conversation for each message, which is quadratic as written.
"""

import bisect
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jinja2
from jinja2 import nodes

_MIN_INDEXED_ITEMS = 16
_PURE_NODES = (
    *(nodes.Name, nodes.Const, nodes.Getattr, nodes.Getitem, nodes.Test),
    *(nodes.UnaryExpr, nodes.BinExpr, nodes.Compare, nodes.Operand),
)

_Index = dict[Any, list[int]]  # for each key, the positions of the items that have it
# For one rendering, in which no list or dict can change: by the key function and the list's identity.
# The list is kept, so that no other gets its identity.
indexes: contextvars.ContextVar[dict[Any, tuple[list[Any], _Index | None]]] = contextvars.ContextVar("indexes")


def shorten_loops(tree: nodes.Template, environment: jinja2.Environment) -> None:
    """Changes the inner loops whose body is one `if`."""
    inner = {id(loop): loop for outer in tree.find_all(nodes.For) for loop in outer.find_all(nodes.For)}
    for loop in inner.values():
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as choice], else_=[], test=None):
                if not loop.recursive:
                    _stop_when_idle(loop, item, choice)
                    _look_up_matches(loop, item, choice, environment)


def _stop_when_idle(loop: nodes.For, item: str, choice: nodes.If) -> None:
    """If a turn does nothing for a reason that is not its item, such as a flag that says "found", so will the rest."""
    match loop.iter:  # a generator that is left early would have its other items for a later loop
        case nodes.Call(node=nodes.Name(name="range")) | nodes.Getitem(arg=nodes.Slice()):
            for branch in (choice, *choice.elif_):
                if not _is_pure(branch.test) or _names(branch.test) & {item, "loop"}:
                    return
                branch.body = branch.body or [nodes.Break(lineno=branch.lineno)]
            choice.else_ = choice.else_ or [nodes.Break(lineno=choice.lineno)]


def _look_up_matches(loop: nodes.For, item: str, choice: nodes.If, environment: jinja2.Environment) -> None:
    """A loop that only notes something of the items that pass a test gets those items from an index."""
    assigned = set[str]()
    for statement in choice.body:
        match statement:
            case nodes.Assign(target=nodes.NSRef(name=name, attr=field), node=value) if _is_pure(value):
                assigned |= {name, field}
            case _:
                return
    if choice.elif_ or choice.else_ or "loop" in _names(choice) or not _is_pure(choice.test):
        return
    key: nodes.Expr
    wanted: nodes.Expr
    match choice.test:
        case test if _names(test) == {item}:
            key, wanted = nodes.Not(test), nodes.Const(False)
        case nodes.Compare(expr=left, ops=[nodes.Operand(op="eq", expr=right)]):
            key, wanted = (left, right) if item in _names(left) else (right, left)
        case _:
            return
    fields = {each.attr for each in _walk(wanted) if isinstance(each, nodes.Getattr)}
    if _names(key) != {item} or (_names(wanted) | fields) & {item, *assigned}:
        return
    items = loop.iter
    bounds: list[nodes.Expr] = []
    match items:
        case nodes.Getitem(node=whole, arg=nodes.Slice(start=start, stop=stop, step=None)):
            items, bounds = whole, [start or nodes.Const(None), stop or nodes.Const(None)]
    if not _is_pure(items):
        return
    name = f"matches {len(environment.filters)}"  # no template can name it
    environment.filters[name] = jinja2.pass_context(functools.partial(_matches, _function(key, item, environment)))
    wanted = nodes.CondExpr(items, wanted, nodes.Const(None))  # with no items, the loop would not have evaluated it
    loop.iter = nodes.Filter(items, name, [wanted, *bounds], [], None, None, lineno=loop.lineno)
    if not any(map(_names, choice.body)):  # it sets constants, which a later match would only set again
        choice.body.append(nodes.Break(lineno=choice.lineno))


def _matches(key_of: Callable[[Any], Any], _context: Any, items: Any, wanted: Any, *bounds: Any) -> Any:
    """The items within the bounds whose key is the wanted one, or all of those if no index can tell."""
    is_indexed = type(items) is list and len(items) >= _MIN_INDEXED_ITEMS and isinstance(wanted, str | int | None)
    if not is_indexed or (index := _index(key_of, items)) is None:
        return items[slice(*bounds)] if bounds else items
    span, positions = range(len(items))[slice(*bounds or [None])], index.get(wanted, [])
    first, end = (bisect.bisect_left(positions, bound) for bound in (span.start, span.stop))
    return (items[positions[each]] for each in range(first, end))


def _index(key_of: Callable[[Any], Any], items: list[Any]) -> _Index | None:
    """None if an item is not plain data, or has no key that can be looked up. The loop then deals with it."""
    known, place = indexes.get(), (key_of, id(items))
    if place not in known:
        known[place] = items, None
        if all(type(item) is dict for item in items):
            with contextlib.suppress(jinja2.TemplateError, ArithmeticError, TypeError):
                index: _Index = {}
                for position, item in enumerate(items):
                    index.setdefault(key_of(item), []).append(position)
                known[place] = items, index
    return known[place][1]


def _function(expression: nodes.Expr, name: str, environment: jinja2.Environment) -> Callable[[Any], Any]:
    """The expression, as a function of its one variable."""
    tree = nodes.Template([nodes.Assign(nodes.Name("result", "store"), expression, lineno=1)], lineno=1)
    tree.set_environment(environment)
    template = environment.from_string(tree)
    return lambda value: vars(template.make_module({name: value}))["result"]


def _is_pure(expression: nodes.Node) -> bool:
    """Whether evaluating it changes nothing."""

    def is_get(node: nodes.Node) -> bool:
        return isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) and node.node.attr == "get"

    return all(isinstance(each, _PURE_NODES) or is_get(each) for each in _walk(expression))


def _names(node: nodes.Node) -> set[str]:
    """The variables that it reads."""
    return {each.name for each in _walk(node) if isinstance(each, nodes.Name)}


def _walk(node: nodes.Node) -> list[nodes.Node]:
    return [node, *node.find_all(nodes.Node)]
