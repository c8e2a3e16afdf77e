import random

import pytest

from sametoken import SamplingParams
from sametoken.loader.locate import open_checkpoint
from sametoken.text.detokenizer import OutputText, StopStrings
from sametoken.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_sentencepiece_tokenizer
from tests.support.engines import exactly

TEXT = "the word 안녕하세요 👩‍👩‍👧 a  é the end"


@pytest.fixture(params=["byte-level", "sentencepiece"])
def tokenizer(request, folder):
    if request.param == "sentencepiece":
        write_sentencepiece_tokenizer(folder, legacy=False)
    return Tokenizer(open_checkpoint(folder))


def pieces(tokenizer, prompt, tokens, stop=()):
    """What can be taken after each token, and at the end."""
    stops = StopStrings(stop)
    output, unread, taken = OutputText(tokenizer.decode, prompt, stops), OutputText(tokenizer.decode, prompt, stops), []
    for token in tokens:
        stopped = output.add(token, may_stop=True)
        unread.add(token, may_stop=True)
        taken.append(output.take())
        if stopped:
            break
    output.finish()
    unread.finish()
    taken.append(output.take())
    assert "".join(taken) == unread.take()
    return taken


def test_characters_split_across_tokens_come_out_whole_wherever_the_prompt_ends(tokenizer):
    tokens = tokenizer.encode(TEXT)
    assert any("\ufffd" in tokenizer.decode([token]) for token in tokens)
    for cut in range(1, len(tokens)):
        head = next(text for end in range(cut, 0, -1) if "\ufffd" not in (text := tokenizer.decode(tokens[:end])))
        assert head + "".join(pieces(tokenizer, tokens[:cut], tokens[cut:])) == TEXT


def test_a_space_survives_a_special_token(tokenizer):
    start, space_and_word = tokenizer.encode("a"), tokenizer.encode("a the")[2:]
    assert "".join(pieces(tokenizer, start, [1, *space_and_word, 1, *space_and_word])) == " the the"


def test_any_bytes_give_the_text_of_decoding_them_at_once(folder):
    tokenizer, draw = Tokenizer(open_checkpoint(folder)), random.Random(0)
    for _ in range(200):
        tokens = [draw.randrange(301) for _ in range(30)]
        assert "".join(pieces(tokenizer, [0], tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("xENDy", ["END"], ["x", "", "", "", ""]),
        ("xENy", ["END"], ["x", "", "", "ENy", ""]),
        ("xEN", ["END"], ["x", "", "", "EN"]),
        ("EEND", ["END"], ["", "E", "", "", ""]),
        ("xEND", ["ND", "END"], ["x", "", "", "", ""]),
    ],
)
def test_the_start_of_a_stop_string_is_held_back_and_released_if_it_does_not_complete(folder, text, stop, expected):
    tokenizer = Tokenizer(open_checkpoint(folder))
    assert pieces(tokenizer, [0], tokenizer.encode(text, add_special_tokens=False), stop) == expected


def test_a_real_stream_joins_to_the_full_text(smol):
    prompt, params = "안녕하세요 😀 " * 4, exactly(30)
    deltas = list(smol.stream(prompt, params))
    (completion,) = smol.generate(prompt, params)
    assert "".join(delta.text for delta in deltas) == completion.text == smol.detokenize(completion.token_ids)
    assert "😀" in completion.text
    assert any(not delta.text for delta in deltas)


def test_stop_strings_end_the_output_but_not_before_min_tokens(llm):
    (letter,) = llm.tokenize("z", add_special_tokens=False)
    params = [SamplingParams(max_tokens=9, logit_bias={letter: 99}, stop="zzz", min_tokens=n) for n in (0, 5)]
    results = [(c.text, len(c.token_ids), c.finish_reason) for c in llm.generate(["a", "a"], params)]
    assert results == [("", 3, "stop"), ("zz", 5, "stop")]


def test_a_special_token_works_as_a_stop_string(llm):
    (completion,) = llm.generate("a", SamplingParams(max_tokens=9, logit_bias={0: 99}, stop="<s>"))
    assert (completion.token_ids, completion.finish_reason) == ([0], "stop")


def test_an_output_cut_inside_a_character_keeps_the_characters_before_it(tokenizer):
    start, tokens = tokenizer.encode("a"), tokenizer.encode("a 한국어")[2:-1]
    assert "".join(pieces(tokenizer, start, tokens)) in (" 한국\ufffd", " 한국\ufffd\ufffd")
