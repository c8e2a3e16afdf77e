from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sametoken import Transcriber
from sametoken.speech.subtitles import as_srt, as_vtt
from tests.support.server import serving, wait_until
from tests.support.whisper import noise, write_audio


@pytest.fixture(scope="module")
def server(whisper):
    with serving(whisper(), "--draft", whisper(noise=0.05)) as server:
        yield server


@pytest.fixture
def library(whisper):
    with Transcriber(whisper(), draft=None) as transcriber:
        yield transcriber


def test_every_response_format_holds_the_librarys_transcript(server, library, tmp_path):
    path = write_audio(tmp_path / "a.mp3", noise(3), "mp3")
    (expected,) = library.transcribe(path, language="de", prompt="hm")

    def ask(form):
        return server.client.audio.transcriptions.create(
            model="m", file=path, language="de", prompt="hm", response_format=form
        )

    with ThreadPoolExecutor() as pool:
        plain, text, srt, vtt, verbose = pool.map(ask, ("json", "text", "srt", "vtt", "verbose_json"))
    assert (plain.text, text, srt, vtt) == (expected.text, expected.text + "\n", as_srt(expected), as_vtt(expected))
    assert (verbose.language, verbose.duration) == ("german", expected.duration)
    assert [(s.start, s.end, s.tokens, s.avg_logprob) for s in verbose.segments] == [
        (s.start, s.end, s.token_ids, s.avg_logprob) for s in expected.segments
    ]
    translated = server.client.audio.translations.create(model="m", file=path, temperature=0.3)
    assert translated.text == library.transcribe(path, task="translate", temperatures=0.3)[0].text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file": ("notes.wav", b"words")}, "notes.wav: it is not audio"),
        ({"file": ("empty.wav", b"")}, "empty.wav"),
        ({"language": "xx"}, "unknown"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"stream": True}, "stream"),
    ],
)
def test_a_bad_upload_or_option_is_named(server, tmp_path, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.client.audio.transcriptions.create(
            **{"model": "m", "file": write_audio(tmp_path / "a.wav", noise(1)), **options}
        )


def test_a_client_that_leaves_ends_its_transcription(server, tmp_path):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    body = head + write_audio(tmp_path / "a.wav", noise(600)).read_bytes() + b"\r\n--b--\r\n"
    before = server.metric("sametoken_sequences_total")
    connection = server.send("/v1/audio/transcriptions", body, {"Content-Type": "multipart/form-data; boundary=b"})
    wait_until(lambda: server.metric("sametoken_sequences_total") > before)
    connection.close()
    wait_until(lambda: server.metric("sametoken_responses_total", status="499"))
    server.wait_until_idle()
    assert server.metric("sametoken_sequences_total") < before + 500
