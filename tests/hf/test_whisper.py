import pytest
import torch
import transformers

from sametoken import SametokenError, hf
from sametoken.engine.encoder_runner import AudioEncoderRunner
from tests.support.whisper import END, IDS, ROWS, build_whisper, features, noise

FEATURES = features([noise(1.2, seed) for seed in range(3)])
START = [IDS[name] for name in ("startoftranscript", "de", "transcribe", "notimestamps")]
ONCE = {"force_unique_generate_call": True, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def model():
    return build_whisper()


@pytest.fixture(scope="module")
def assistant():
    return build_whisper(noise=0.05)


def padded_prompts():
    rows = [[END, END, END, *START], [IDS["startofprev"], 20, 21, *START], [IDS["startofprev"], END, 30, *START]]
    return torch.tensor(rows), torch.tensor(rows) != END


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": ["en", "fr", "de"], "task": "translate"},
        {"return_timestamps": True},
        {"num_beams": 3, "return_timestamps": True},
        {"prompt_ids": torch.tensor([IDS["startofprev"], 40, 41]), "repetition_penalty": 1.3},
        {"temperature": (0.0,), "no_speech_threshold": 1e-4, "logprob_threshold": -0.9, "return_timestamps": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_batch_with_an_assistant_equals_transformers_without(model, assistant, options):
    actual = hf.generate(model, input_features=FEATURES, assistant_model=assistant, num_assistant_tokens=3, **options)
    assert actual.tolist() == model.generate(FEATURES, **options).tolist()


def test_long_audio_equals_transformers(model, assistant):
    long = torch.cat([FEATURES, FEATURES.flip(0), FEATURES.flip(2)], dim=2)
    mask = (torch.arange(6 * ROWS) < torch.tensor([[6 * ROWS], [ROWS], [5 * ROWS]])).long()
    options = {
        "attention_mask": mask,
        "return_timestamps": True,
        "condition_on_prev_tokens": True,
        "max_new_tokens": 20,
    }
    assert hf.generate(model, long, assistant_model=assistant, **options).equal(model.generate(long, **options))


@pytest.mark.parametrize("shift", [None, 5])
def test_padded_decoder_ids_continue_as_each_row_does_alone(model, assistant, shift):
    ids, mask = padded_prompts()
    positions = mask.cumsum(-1) - 1 + (shift or 0)
    inputs = {"decoder_input_ids": ids, "decoder_attention_mask": mask, "decoder_position_ids": shift and positions}
    output = hf.generate(model, FEATURES, assistant_model=assistant, **inputs, **ONCE)
    for row, new in enumerate(output[:, ids.shape[1] :]):
        whole = torch.cat([ids[row][mask[row]], new])[None]
        places = torch.arange(whole.shape[1])[None] + (shift or 0)
        logits = model(FEATURES[row : row + 1], decoder_input_ids=whole, decoder_position_ids=places).logits[0, -13:-1]
        logits[:, model.generation_config.suppress_tokens] = logits[0, [7, END]] = -torch.inf
        assert logits.argmax(-1).equal(new)


def test_attentions_and_hidden_states_are_transformers(assistant):
    model, (ids, mask) = build_whisper(), padded_prompts()
    flags = dict.fromkeys(
        ("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_logits"), True
    )
    options = {"decoder_input_ids": ids, "decoder_attention_mask": mask, **flags, **ONCE}
    actual = hf.generate(model, FEATURES, assistant_model=assistant, **options)
    model.set_attn_implementation("eager")
    expected = model.generate(FEATURES, **options)
    assert type(actual) is type(expected)
    for name in ("sequences", "logits", "encoder_attentions", "encoder_hidden_states"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=0)
    for name in ("cross_attentions", "decoder_attentions", "decoder_hidden_states"):
        torch.testing.assert_close(actual[name][1:], expected[name][1:], atol=1e-3, rtol=0)
        torch.testing.assert_close(actual[name][0][1][1], expected[name][0][1][1], atol=1e-3, rtol=0)


def test_sampled_fallbacks_depend_on_neither_the_batch_nor_the_assistant(model, assistant):
    options = {"temperature": (0.0, 0.8), "logprob_threshold": 0.0, "seed": 3, **ONCE}
    together = hf.generate(model, FEATURES, assistant_model=assistant, **options)
    assert together.tolist() == [hf.generate(model, row[None], **options)[0].tolist() for row in FEATURES]
    assert not together.equal(hf.generate(model, FEATURES, **ONCE))


@pytest.mark.parametrize("is_decoder_only", [False, True])
def test_a_distilled_assistant_borrows_the_encoder_and_torch_runs_nothing(
    model, tmp_path, monkeypatch, is_decoder_only
):
    distilled = build_whisper(noise=0.05)
    distilled.model.encoder = build_whisper().model.encoder
    if is_decoder_only:
        distilled.save_pretrained(tmp_path)
        distilled = transformers.WhisperForCausalLM.from_pretrained(tmp_path)
    expected, encodes, read = model.generate(FEATURES, **ONCE), [], AudioEncoderRunner.run
    monkeypatch.setattr(AudioEncoderRunner, "run", lambda *args: encodes.append(bool(args[0]._encode)) or read(*args))
    monkeypatch.setattr(torch.nn.functional, "conv1d", None)
    assert hf.generate(model, FEATURES, assistant_model=distilled, num_assistant_tokens=3, **ONCE).equal(expected)
    assert sorted(encodes) == [False] * 3 + [True] * 3


def test_what_cannot_be_honoured_is_refused(model):
    for options, message in [
        ({"input_features": FEATURES[:, :40]}, r"\[batch, 80, frames\]"),
        ({"num_beam_groups": 2}, "num_beam_groups"),
        ({"language": "klingon"}, "klingon"),
        ({"encoder_outputs": FEATURES}, "encoder_outputs"),
        ({"decoder_input_ids": padded_prompts()[0][:2]}, "a row for each"),
        ({"decoder_attention_mask": padded_prompts()[1]}, "needs decoder_input_ids"),
        ({"assistant_model": build_whisper(english=True)}, "128 mel bands"),
        ({"assistant_model": build_whisper(vocab_size=400)}, "400 tokens"),
    ]:
        with pytest.raises(SametokenError, match=message):
            hf.generate(model, **{"input_features": FEATURES, **options})
    with pytest.raises(SametokenError, match=r"Use sametoken\.hf\.generate"):
        model.generate(FEATURES, custom_generate=hf.decode)
