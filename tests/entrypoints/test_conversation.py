import pytest

from sametoken import LLM, SametokenError, SamplingParams
from sametoken.spec_decode import lookup
from sametoken.text.chat import ChatTemplates
from tests.support.checkpoints import BOS, EOS, edit_json, write_sentencepiece_tokenizer
from tests.support.engines import alone, exactly, record_spans, vary

ENDS_AFTER_THREE = SamplingParams(min_tokens=3, logit_bias={EOS: 99})


def test_a_second_turn_on_a_warm_cache_equals_a_cold_run(smol):
    with vary(smol, prefix_cache=True) as llm:
        conversation = llm.conversation()
        first = conversation.generate("Hello my name is", exactly(10))
        passes = record_spans(llm)
        second = conversation.generate("Today", exactly(10))
    history = first.prompt_token_ids + first.token_ids
    assert second.prompt_token_ids == history + smol.tokenize("Today")
    assert [second] == smol.generate(second.prompt_token_ids, exactly(10))
    assert second.stats.cached_tokens == len(history) - 1
    assert passes[0][0].token_ids == second.prompt_token_ids[len(history) - 1 :]
    assert conversation.token_ids == second.prompt_token_ids + second.token_ids


def test_turns_of_any_length_add_no_second_bos(llm):
    conversation, params = llm.conversation(), exactly(5, logit_bias={BOS: -99})
    for turn in ("the start", [7, 8, 9], "", "x" * 40):
        before = len(conversation.token_ids)
        completion = conversation.generate(turn, params)
        assert [completion] == alone(llm, [completion.prompt_token_ids], params)
        assert completion.stats.cached_tokens == max(before - 1, 0)
    conversation.chat("a", params)
    assert conversation.token_ids.count(BOS) == 1


def test_appended_text_gains_no_space_with_a_sentencepiece_tokenizer(folder):
    write_sentencepiece_tokenizer(folder, legacy=False)
    with LLM(folder) as llm:
        conversation = llm.conversation()
        conversation.generate("a", exactly(1, logit_bias={llm.tokenize("ab")[-1]: 99}))
        assert llm.detokenize(conversation.generate("c", exactly(1)).prompt_token_ids) == "<s> abc"


@pytest.mark.parametrize("params", [ENDS_AFTER_THREE, exactly(3)], ids=["ended", "cut short"])
def test_a_chat_turn_is_closed_exactly_once(llm, params):
    conversation = llm.conversation(system="Be brief.")
    first = conversation.chat("one", params)
    second = conversation.chat("two", params)
    assert llm.detokenize(first.prompt_token_ids) == "<s>[system] Be brief.</s>[user] one</s>[assistant] "
    kept = first.prompt_token_ids + first.token_ids[:3]
    assert second.prompt_token_ids == kept + llm.tokenize("</s>[user] two</s>[assistant] ", add_special_tokens=False)


def test_a_real_chat_has_the_tokens_of_the_whole_conversation_rendered_at_once(smol):
    conversation, params, messages = smol.conversation(), SamplingParams(max_tokens=30), []
    for text in ("My name is Ada. Say hi.", "What is my name?"):
        messages.append({"role": "user", "content": text})
        reply = conversation.chat(text, params)
        assert [reply] == smol.chat(messages, params)
        messages.append({"role": "assistant", "content": reply.text})


def test_a_refused_turn_leaves_the_history_intact(llm):
    conversation = llm.conversation()
    with pytest.raises(SametokenError, match="empty"):
        conversation.generate("")
    conversation.chat("one", exactly(4))
    history = conversation.token_ids
    with pytest.raises(SametokenError, match=r"the conversation: it has \d+ tokens, and the context holds 256"):
        conversation.chat("x" * 250)
    with pytest.raises(SametokenError, match="n must be 1"):
        conversation.generate("a", exactly(1, n=2))
    assert conversation.generate("", exactly(1, logit_bias=dict.fromkeys(range(301), float("-inf")))).error
    assert conversation.token_ids == history
    assert conversation.chat("two", exactly(4)).prompt_token_ids[: len(history)] == history


@pytest.mark.parametrize("counts_turns", [False, True])
def test_a_long_conversation_renders_and_indexes_little_more_than_its_new_turn(folder, monkeypatch, counts_turns):
    template = "{% for m in messages %}{{ loop.index if counts }}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}>"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    edit_json(folder / "config.json", max_position_embeddings=4096)
    sizes, indexed, render, add = [], [], ChatTemplates.render, lookup._Index.add
    monkeypatch.setattr(ChatTemplates, "render", lambda self, m, **o: sizes.append(len(m)) or render(self, m, **o))
    monkeypatch.setattr(
        lookup._Index, "add", lambda self, salt, text, at: indexed.append(len(text) - at) or add(self, salt, text, at)
    )
    with LLM(folder, draft_tokens=2) as llm:
        conversation = llm.conversation(chat_template_kwargs={"counts": counts_turns})
        for _ in range(100):
            conversation.chat("a", exactly(3, logit_bias={llm.tokenize("b")[-1]: 100}))
        assert f"{'199' * counts_turns}ua</s>>bbb" in llm.detokenize(conversation.token_ids[-20:])
        assert sum(indexed) < 2 * len(conversation.token_ids)
        assert counts_turns or sum(sizes) < 2000
