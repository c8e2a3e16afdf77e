"""The same model, settings and token ids give the bits and the fingerprint that they gave in `d9a106c`."""

import pytest

from tests.released.observations import SETTINGS, WHISPERS, recorded, speech_outputs, text_outputs

OUTPUTS = recorded("outputs.json")


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_tiny_model_gives_the_released_bits_under_each_numeric_setting(checkpoint, whisper, name):
    observe, model = (
        (speech_outputs, whisper(**WHISPERS[name])) if name in WHISPERS else (text_outputs, checkpoint(name))
    )
    assert {setting: observe(model, **SETTINGS[setting]) for setting in OUTPUTS[name]} == OUTPUTS[name]
