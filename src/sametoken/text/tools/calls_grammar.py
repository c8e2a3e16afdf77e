"""The grammar of a reply's calls."""

import json
from collections.abc import Sequence

from ...sampling.grammar import json_rule
from .arguments_grammar import ArgumentsGrammar
from .formats import ARGUMENTS, ID, NAME, CallFormat, pieces
from .rules import Rules, one_of, quoted
from .schemas import Schema

GAP = r"/[ \n]{1,2}/"
_ANY_ID = "/[A-Za-z0-9_-]{1,40}/"


class CallsGrammar:
    def __init__(
        self, rules: Rules, call_format: CallFormat, functions: Sequence[tuple[str, Schema]], may_call_several: bool
    ) -> None:
        self._rules, self._format, pairs = rules, call_format, call_format.pairs
        self._functions = [
            (name, rules.add(ArgumentsGrammar(rules, pairs, schema).build() if pairs else json_rule(schema)))
            for name, schema in functions
        ]
        self._call = rules.add(one_of([self._spelled(each) for each in call_format.calls]))
        self._ending = rules.literal(call_format.closing)
        if may_call_several and call_format.separator is not None:
            separator = rules.literal(call_format.separator) or f"{GAP}?"
            self._ending = f"({separator} {self._call})* {self._ending}"

    def calls(self) -> str:
        return f"{one_of(list(map(self._opening, self._format.openings)))} {self._call} {self._ending}"

    def text_then_calls(self) -> str:
        """Once the text has the tag that starts a call, one must follow."""
        opening, call = self._format.openings[0].lstrip(), self._format.calls[0]
        if opening:
            return f"{self._rules.up_to(opening)} {self._call} {self._ending}"
        tag = self._rules.lexemes(pieces(call)[0])[0]
        return f"{self._rules.up_to(tag)} {self._spelled(call.removeprefix(tag))} {self._ending}"

    def _spelled(self, call: str) -> str:
        pattern, options = self._format.spelled_out(call), []
        is_in_json = f'"{NAME}"' in pattern and not self._format.pairs
        for name, arguments in self._functions:
            written = json.dumps(name, ensure_ascii=False)[1:-1] if is_in_json else name
            filled = {NAME: quoted(written), ID: _ANY_ID, ARGUMENTS: arguments}
            options.append(" ".join(filled.get(each) or self._rules.literal(each) for each in pieces(pattern)))
        return one_of(options)

    def _opening(self, literal: str) -> str:
        """White space at its start is optional, since it may be the end of the thinking's."""
        space = literal[: len(literal) - len(literal.lstrip())]
        return (f"{quoted(space)}? " if space else "") + self._rules.literal(literal.lstrip())
