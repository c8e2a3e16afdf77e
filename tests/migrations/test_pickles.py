"""Requests and results that a release pickled open as today's."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from sametoken import LLM, SamplingParams, Transcriber
from tests.support.checkpoints import edit_json


def stored(release):
    return pickle.loads((Path(__file__).parents[1] / "released" / release / "objects.pickle").read_bytes())


@pytest.mark.parametrize("release", ["d9a106c", "e380c1d"])
def test_old_params_give_their_results_whatever_the_checkpoint_sets(folder, release):
    old = stored(release)
    expected = old.get("completion", old["delta"].completion)
    edit_json(folder / "generation_config.json", suppress_tokens=expected.token_ids, no_repeat_ngram_size=1)
    with LLM(folder) as llm:
        assert llm.generate(old["prompt"], old["params"]) == [expected]
        assert llm.generate(old["prompt"], replace(old["params"], suppress_tokens=None)) != [expected]


def test_todays_params_stay_unset_in_a_copy_or_a_pickle():
    assert pickle.loads(pickle.dumps(SamplingParams())) == copy.copy(SamplingParams()) == SamplingParams()


def test_results_of_the_second_release_equal_new_ones(llm, whisper):
    old = stored("e380c1d")
    assert llm.generate(old["prompt"], SamplingParams(max_tokens=6)) == [old["delta"].completion]
    assert llm.score(old["prompt"]) == [old["score"]]
    with Transcriber(whisper()) as transcriber:
        options = {"timestamps": False, "vad": False, "word_timestamps": True, "multilingual": False}
        (heard,) = transcriber.transcribe(old["sound"], **options)
    (notice,) = old["transcript"].notices
    assert heard == replace(old["transcript"], notices=(replace(notice, message=heard.notices[0].message),))  # reworded


def test_transcripts_differ_if_only_their_notices_or_windows_do():
    transcript = stored("e380c1d")["transcript"]
    (segment,) = transcript.segments
    assert replace(transcript, notices=()) != transcript
    assert replace(segment, language="xx") != segment != replace(segment, window_start=1.0)
