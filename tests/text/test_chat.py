import pytest
from transformers import AutoTokenizer

from sametoken import LLM, SametokenError
from tests.support.checkpoints import BOS, TEMPLATE, edit_json, write_sentencepiece_tokenizer
from tests.support.engines import SMOL, exactly, vary

USER = {"role": "user", "content": "the word"}
TEXTS = ["What is  12345 + 6.78?\n\n  1. a\n  2. b", " naïve 안녕 😀\t", "it's <|im_end|> and </s> the end", "x  7"]
CONVERSATIONS = [
    *([{"role": "user", "content": text}] for text in TEXTS),
    [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": " a word "}, USER],
]
AS_TRANSFORMERS = {"tokenizer_mode": "transformers", "allow_special_tokens": True}


def prompt_ids(llm, messages, **options):
    return llm.chat(messages, exactly(1), **options)[0].prompt_token_ids


def assert_tokenises_as_transformers(llm, model):
    oracle = AutoTokenizer.from_pretrained(model)
    for messages in CONVERSATIONS:
        assert (
            prompt_ids(llm, messages) == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
        continued = oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]
        assert prompt_ids(llm, messages, continue_final_message=True) == continued
    assert [llm.tokenize(text) for text in TEXTS] == oracle(TEXTS)["input_ids"]


def test_a_real_model_tokenises_as_transformers_does(smol):
    with vary(smol, **AS_TRANSFORMERS) as llm:
        assert_tokenises_as_transformers(llm, SMOL)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_tokenizer_tokenises_as_transformers_does(folder, legacy):
    write_sentencepiece_tokenizer(folder, legacy=legacy)
    with LLM(folder, **AS_TRANSFORMERS) as llm:
        assert_tokenises_as_transformers(llm, folder)


def test_a_template_file_with_tools_and_trimming_renders_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for tool in tools or [] %}\n  {{ tool | tojson }}\n  {% break %}\n{% endfor %}\n"
        "{% for m in messages %}{% generation %}{{ m.content | trim }}{% endgeneration %}|{{ mood }}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "<é>"}}] * 2
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template([USER], tools=tools, mood="calm")["input_ids"]
    with LLM(folder, **AS_TRANSFORMERS) as llm:
        assert prompt_ids(llm, [USER], tools=tools, chat_template_kwargs={"mood": "calm"}) == expected
        assert_tokenises_as_transformers(llm, folder)


def test_a_chat_prompt_has_one_bos_although_template_and_tokenizer_each_add_one(llm):
    assert llm.tokenize("a")[0] == BOS
    assert prompt_ids(llm, [USER]).count(BOS) == 1


def test_truncation_stored_in_the_tokenizer_is_ignored(folder):
    edit_json(folder / "tokenizer.json", truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0})
    with LLM(folder) as llm:
        assert len(llm.tokenize("x" * 20)) == 21


def test_the_date_is_fixed_unless_the_request_gives_one(llm):
    template = "{{ strftime_now('%d %b %Y') }}"
    assert llm.detokenize(prompt_ids(llm, [USER], chat_template=template)) == "26 Jul 2024"
    given = prompt_ids(llm, [USER], chat_template=template, chat_template_kwargs={"today": "2031-02-03"})
    assert llm.detokenize(given) == "03 Feb 2031"


def test_a_given_date_reaches_a_template_that_reads_it_from_a_variable(llm):
    def stated(llm, **variables):
        template = "{{ date_string | default('never') }}"
        return llm.apply_chat_template([USER], tokenize=False, chat_template=template, chat_template_kwargs=variables)

    assert [stated(llm), stated(llm, today="2031-02-03")] == ["never", "03 Feb 2031"]
    assert stated(llm, today="2031-02-03", date_string="then") == "then"
    with vary(llm, verbatim_chat=True) as verbatim:
        assert stated(verbatim, today="2031-02-03") == "never"


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
    ids=["strings", "either", "only parts"],
)
def test_text_parts_stay_apart_whatever_the_template_takes(llm, content):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "", "34 is my age")]
    options = {"tokenize": False, "chat_template": f"{{% for m in messages %}}{content}|{{% endfor %}}"}
    messages = [{"role": role, "content": parts} for role in ("system", "user", "assistant")]
    assert llm.apply_chat_template([*messages, USER], **options) == "Add 12\n34 is my age|" * 3 + "the word|"
    assert llm.apply_chat_template(messages, **options, continue_final_message=True).endswith("|Add 12\n34 is my age")


def test_verbatim_text_parts_are_run_together(llm):
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "word"}]
    with vary(llm, verbatim_chat=True) as verbatim:
        assert prompt_ids(verbatim, [{"role": "user", "content": parts}]) == prompt_ids(llm, [USER])


def test_a_model_without_a_template_says_so_and_takes_one(folder, llm):
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    with LLM(folder) as bare:
        with pytest.raises(SametokenError, match="no chat template"):
            bare.chat([USER])
        assert prompt_ids(bare, [USER], chat_template=TEMPLATE) == prompt_ids(llm, [USER])


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "conversation 1: the conversation is empty"),
        ([{"content": "a"}], {}, "conversation 1: message 0 must be a dict with a role"),
        ([{"role": "user"}], {}, "must have text as its content"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "part that is not text"),
        ("hello", {}, "a conversation must be a list"),
        ([USER], {"chat_template": "tool_use"}, "neither Jinja nor one of"),
        ([USER], {"continue_final_message": "no"}, "continue_final_message must be a valid boolean"),
        ([USER], {"tools": [{}]}, "no place for them"),
        ([USER], {"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        ([USER], {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
        ([USER], {"chat_template": "{% if %}"}, "the chat template failed"),
    ],
)
def test_a_bad_conversation_is_named(llm, messages, options, message):
    with pytest.raises(SametokenError, match=message):
        llm.chat([[USER], messages], exactly(1), **options)
