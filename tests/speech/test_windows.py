"""The timestamp rules, and what is made of a window's tokens."""

import numpy as np
import pytest
import torch
import transformers

from sametoken.backends.sampling import SampledToken, SamplingMetadata, SamplingSettings, restricted
from sametoken.loader.locate import open_checkpoint
from sametoken.sampling.logits_processor import LogitsRow
from sametoken.speech.logits_processors import TimestampLogitsProcessor
from sametoken.speech.segments import Attempt
from sametoken.speech.vocabulary import Vocabulary
from sametoken.text.processor import TextProcessor
from tests.support.whisper import END, FIRST_TIMESTAMP, ROWS, build_whisper

SIZE = FIRST_TIMESTAMP + ROWS + 1


@pytest.fixture(scope="module")
def vocabulary(whisper):
    return Vocabulary(TextProcessor(open_checkpoint(whisper()), SIZE), SIZE)


def attempt(vocabulary, script):
    """Digits are timestamps, letters are text, and a full stop is the end token."""
    ids = [END if each == "." else FIRST_TIMESTAMP + int(each) if each.isdigit() else ord(each) for each in script]
    return Attempt([SampledToken(token, -0.1, {}) for token in ids], 0.0, vocabulary)


def test_the_rules_allow_what_transformers_allows(vocabulary):
    config, random = build_whisper().generation_config, np.random.default_rng(0)
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, 1),
            transformers.SuppressTokensLogitsProcessor(config.suppress_tokens),
            transformers.WhisperTimeStampLogitsProcessor(config, 1),
        ]
    )
    for _ in range(60):
        rules, tokens = TimestampLogitsProcessor(vocabulary, timestamps=True), [END + 1]
        while len(tokens) < 30 and tokens[-1] != END:
            logits = random.normal(0, 2, SIZE).astype(np.float32)
            expected = processors(torch.tensor([tokens]), torch.tensor(logits)[None])[0].numpy()
            assert np.array_equal(
                restricted(rules.process(SamplingMetadata(0, SamplingSettings()), LogitsRow(SIZE, None)), logits),
                expected,
            )
            tokens.append(int(expected.argmax()))
            rules.commit(tokens[-1])


@pytest.mark.parametrize(("script", "may_end"), [("0a33", False), ("0a35", True), ("0a3", True), ("0a33b", True)])
def test_a_segment_that_is_known_to_be_whole_is_not_left_to_the_next_window(vocabulary, script, may_end):
    rules = TimestampLogitsProcessor(vocabulary, timestamps=True, whole_rows=5)
    for token in attempt(vocabulary, script).tokens:
        rules.commit(token.token_id)
    assert rules.process(SamplingMetadata(0, SamplingSettings()), LogitsRow(SIZE, None)).allowed[END] == may_end


@pytest.mark.parametrize(
    ("script", "spans", "done"),
    [
        ("0ab3.", [(0, 3)], 8),
        ("1a33b5.", [(1, 3), (3, 5)], 8),
        ("0a33b56.", [(0, 3), (3, 5)], 5),  # the window's end has cut a segment
        ("0a34bc.", [(0, 3)], 3),
        ("0a3", [(0, 3)], 3),  # the context ran out
        ("2abc.", [(2, 8)], 8),
        ("abc.", [(0, 8)], 8),
        ("0a9.", [(0, 8)], 8),
    ],
)
def test_a_window_is_done_up_to_its_last_whole_segment(vocabulary, script, spans, done):
    pieces, num_samples = attempt(vocabulary, script).split(8 * 320)
    assert ([(piece.start / 320, piece.end / 320) for piece in pieces], num_samples / 320) == (spans, done)


def test_loops_are_noticed(vocabulary):
    assert attempt(vocabulary, "so it goes " * 8).repeats_itself
    assert not attempt(vocabulary, "no no no, he said, and he said it again").repeats_itself
