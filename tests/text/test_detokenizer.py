import random

import pytest

from sametoken import SamplingParams
from sametoken.loader.locate import open_checkpoint
from sametoken.text.detokenizer import Detokenizer, OutputText, StopStrings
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
    stops = StopStrings.of(stop, {})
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


def runs_without_a_whole_end(tokenizer, length):
    """Token ids that give no text, or text that keeps ending in a replacement character."""

    def encode(text):
        return tokenizer.encode_continuation(text)

    half = encode("한")[:2]
    units = [encode("\ufffd"), encode("\ufffdx"), half, half[1:], [1], [1, *encode("\ufffd")]]
    return [[*encode("é"), *unit * length, *encode(" the 한")] for unit in units]


def test_a_long_run_without_a_whole_character_gives_the_text_of_decoding_it_at_once(tokenizer):
    start = tokenizer.encode("a")
    for length in (*range(45, 54), 200):
        for tokens in runs_without_a_whole_end(tokenizer, length):
            tokens = [*tokenizer.encode_continuation(" the"), *tokens[2:]]
            assert "a" + "".join(pieces(tokenizer, start, tokens)) == tokenizer.decode(start + tokens)


def test_the_tokens_decoded_grow_no_faster_than_a_run_without_a_whole_character(tokenizer):
    def work(tokens):
        lengths = []
        detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or tokenizer.decode(ids), [])
        for token in tokens:
            detokenizer.add(token)
        return sum(lengths)

    for short, long in zip(*(runs_without_a_whole_end(tokenizer, length) for length in (100, 1000)), strict=True):
        assert work(long) < 15 * work(short)


def test_stop_strings_cut_where_a_search_of_the_whole_text_does():
    draw = random.Random(0)
    for _ in range(2000):
        words = ["".join(draw.choices("ab", k=draw.randrange(4))) for _ in range(12)]
        stops = ["".join(draw.choices("ab", k=draw.randint(1, 7))) for _ in range(2)]
        output = OutputText(
            lambda ids, words=words: "".join(words[each] for each in ids), [], StopStrings.of(stops, {})
        )
        first, text = draw.randrange(6), ""
        for index, word in enumerate(words):
            old, text = text, text + word
            starts = [text.find(stop, max(len(old) - len(stop) + 1, 0)) for stop in stops if index >= first]
            if output.add(index, may_stop=index >= first):
                assert output.settled() == text[: min(each for each in starts if each >= 0)]
                break
            assert max(starts, default=-1) < 0
            held = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops))
            assert output.settled() == text[:held]


def test_the_work_on_a_long_stop_string_grows_no_faster_than_the_text():
    def work(size):
        class Stop(str):
            def startswith(self, start, *place):
                compared.append(len(start))
                return super().startswith(start, *place)

        compared = []
        output = OutputText(lambda ids: "".join(map(chr, ids)), [], StopStrings.of([Stop("a" * size + "b")], {}))
        assert not any(output.add(ord(each), may_stop=True) for each in "a" * 2 * size + "c")
        return sum(compared)

    assert work(1000) < 15 * work(100)
