"""What a reply may consist of, and the grammar of one that must keep to a shape."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...sampling.grammar import json_rule
from ...text.processor import TextProcessor
from ...text.thinking import CALL, END_CALL, END_THINK, MARKS, THINK, Thinking
from .protocol import Function

CallStyle = Literal["tagged", "bare"]  # Qwen's and Hermes', and Llama 3's

_ANY_TEXT = r"/(?s:.*)/"


def call_style(template: str) -> CallStyle | None:
    if CALL in template:
        return None if "<function=" in template or "<arg_key>" in template else "tagged"  # those hold XML
    return "bare" if '"parameters"' in template else None


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply may consist of."""

    thinking: Thinking = "none"
    schema: Mapping[str, Any] | None = None
    functions: Sequence[Function] = ()
    style: CallStyle = "bare"
    must_call: bool = False
    may_call_several: bool = True

    def grammar(self, text: TextProcessor) -> str | None:
        if self.schema is None and not self.must_call and not any(each.strict for each in self.functions):
            return None
        special = {mark: text.grammars.special_token(text.tokenizer.id_of(mark)) for mark in MARKS}
        named = {mark: token or json.dumps(mark) for mark, token in special.items()}

        def up_to(mark: str) -> str:
            return f": {_ANY_TEXT} {named[mark]}" if special[mark] else f"[lazy]: {_ANY_TEXT} {named[mark]}"

        thought = {"none": "", "possible": f"({named[THINK]} thought GAP?)?", "begun": "thought GAP?"}[self.thinking]
        rules = [f"start: {thought} answer", f"thought{up_to(END_THINK)}", r"GAP: /[ \n]{1,2}/"]
        answers = [] if self.must_call or self.schema is None else [json_rule(self.schema)]
        if self.functions:
            is_tagged, more = self.style == "tagged", "(GAP? call)*" if self.may_call_several else ""
            rules += [
                f"call: {named[CALL]} rest" if is_tagged else "call: function",
                f'rest: "\\n" function "\\n" {named[END_CALL]}',
                f"function: {' | '.join(map(self._function, self.functions))}",
            ]
            if self.must_call or self.schema is not None:
                answers.append(f"call {more}" if is_tagged else "call")
            elif is_tagged:
                rules.append(f"lead{up_to(CALL)}")
                answers += [_ANY_TEXT, f"lead rest {more}"]
            else:
                answers += [r"/\s*[^{\s](?s:.*)/", "call"]
        return "\n".join([*rules, f"answer: {' | '.join(answers)}"])

    def arguments_schema(self, function: Function) -> dict[str, Any]:
        return {"type": "object", **(function.parameters if function.strict or self.must_call else {})}

    def _function(self, function: Function) -> str:
        key = "arguments" if self.style == "tagged" else "parameters"
        opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
        return f'{json.dumps(opening)} {json_rule(self.arguments_schema(function))} "}}"'
