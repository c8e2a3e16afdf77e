"""Tiny models with chat templates for tools. The templates are ours, and write calls in the published formats."""

import tokenizers
import torch

from sametoken.entrypoints.protocols.endpoints import CHAT
from sametoken.entrypoints.protocols.record import RequestRecord
from tests.support.checkpoints import EOS, build_model, edit_json, write_tokenizer

_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for k, y in x | dictsort %}"
    "{{ k }}:{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}}{% elif x is sequence %}[{% for y in x %}{{ v(y) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_SHORT_IDS = "{{ raise_exception('ids have 9 characters') if call.id | length != 9 }}"
_ONE_CALL = "{{ raise_exception('one call at a time') if loop.length > 1 }}"


def template(call, opening="", separator="", closing="", *, start=_TOOLS, turn="[assistant]", thought="", answer=""):
    calls = (
        f"{opening}{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}"
        f"{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}{closing}"
    )
    reply = f"{turn}{thought}{{% if m.tool_calls %}}{calls}{{% else %}}{answer}{{{{ m.content }}}}{{% endif %}}"
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{reply}{{% else %}}"
        f"[{{{{ m.role }}}}]{{{{ m.content }}}}{{% endif %}}</s>{{% endfor %}}"
        f"{{{{ '{turn}' if add_generation_prompt }}}}"
    )


def without_calls(start):
    return start + "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"


HERMES_CALL = f"<tool_call>\n{_JSON}\n</tool_call>"
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, x in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ x if x is string or x is boolean else x | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
TEMPLATES = {  # by the format's name: the template, and the marks that its vocabulary has
    "Hermes": (template(HERMES_CALL, separator="\n"), ["<tool_call>", "</tool_call>"]),
    "Qwen's XML": (template(XML_CALL, separator="\n"), ["<tool_call>", "</tool_call>"]),
    "Gemma 4": (
        template(
            "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>",
            start=_GEMMA_VALUE + _TOOLS,
            thought="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}",
        ),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "Harmony": (
        template(
            "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            "{{ f.arguments | tojson }}{% endif %}",
            start="{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}"
            "{{ reasoning_effort }}",
            turn="<|start|>assistant",
            thought="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}"
            "<|end|><|start|>assistant{% endif %}",
            answer="<|channel|>final<|message|>",
        ),
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"],
    ),
    "Mistral": (
        template(_SHORT_IDS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "Mistral's list": (
        template(_SHORT_IDS + _JSON[:-1] + ', "id": "{{ call.id }}"}', "[TOOL_CALLS][", ", ", "]"),
        ["[TOOL_CALLS]"],
    ),
    "Llama 3": (template(_ONE_CALL + _JSON.replace('"arguments"', '"parameters"')), []),
    "LFM": (without_calls(_TOOLS), ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "Granite 3": (without_calls(_TOOLS), ["<|tool_call|>"]),
    "Phi-4": (without_calls("{{ messages[0].tools }}"), ["<|tool_call|>", "<|/tool_call|>"]),
}
INSTRUCTED = without_calls(_TOOLS + '<tool_call>\n{"name": <a name>, "arguments": <an object>}\n</tool_call>')


def chat_handler(llm, body, endpoint=CHAT):
    return RequestRecord(endpoint=endpoint, body=body, seed=0).handler(llm._engine)


def grammar_of(llm, reply_format):
    return reply_format.grammar(llm._engine.text.tokenizer, llm._engine.text.grammars)


def make_template_model(folder, source, marks=(), *, script=None):
    """Its marks are special tokens. With a `script`, each list of texts in it is said token by token, then EOS."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(marks))
    tokenizer.add_tokens([text for line in script or () for text in line if text not in marks])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=source)
    model = build_model("llama", vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=16384)
    if script:
        _follow(model, [[*map(tokenizer.token_to_id, line), EOS] for line in script])
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _follow(model, lines):
    """The layers add nothing, so a token's embedding alone decides the next."""
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    steps = [pair for line in lines for pair in zip(line, line[1:], strict=False)]  # noqa: RUF007
    for feature, (token, following) in enumerate(steps):
        model.model.embed_tokens.weight[token, feature] = 1
        model.lm_head.weight[following, feature] = 8
