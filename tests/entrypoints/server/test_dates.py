import datetime
import json
import shutil

import pytest

from sametoken import LLM, SamplingParams
from tests.support.checkpoints import TEMPLATE, edit_json
from tests.support.server import serving

HELLO = [{"role": "user", "content": "Hello"}]
DATES = "{{ strftime_now('%Y-%m-%d') }}/{{ date_string | default('26 Jul 2024') }}"
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4, "seed": 0, "return_token_ids": True},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 4, "seed": 0, "return_token_ids": True},
    "/tokenize": {"messages": HELLO},
}


@pytest.fixture(scope="module")
def library(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("dated") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=DATES + TEMPLATE)
    with LLM(folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(library):
    with serving(library.manifest["model"], "--threads", 1) as server:
        yield server


def told(server, path, **fields):
    """The date that the response reports, and the prompt."""
    reply = json.loads(server.fetch(path, BODIES[path] | fields)[1])
    ids = reply.get("tokens") or reply.get("choices", [reply])[0]["prompt_token_ids"]
    return reply["today"], json.loads(server.fetch("/detokenize", {"tokens": ids})[1])["prompt"]


@pytest.mark.parametrize("path", BODIES)
def test_a_template_is_told_todays_date_and_the_response_reports_it(server, path):
    before = datetime.date.today()
    today, prompt = told(server, path)
    assert before <= (date := datetime.date.fromisoformat(today)) <= datetime.date.today()
    assert prompt.startswith(f"{today}/{date:%d %b %Y}")
    assert told(server, path, chat_template_kwargs={"today": today}) == (today, prompt)


@pytest.mark.parametrize("path", BODIES)
def test_a_request_may_name_the_date(server, path):
    today, prompt = told(server, path, chat_template_kwargs={"today": "2025-02-03"})
    assert (today, prompt[:22]) == ("2025-02-03", "2025-02-03/03 Feb 2025")


def test_a_stream_reports_the_date_that_replays_it_and_the_library_keeps_the_fixed_one(server, library):
    chunks = list(server.client.chat.completions.create(model="m", messages=HELLO, seed=0, max_tokens=9, stream=True))
    (today,) = {chunk.today for chunk in chunks}
    params = SamplingParams(seed=0, max_tokens=9, temperature=1)
    (replayed,) = library.chat(HELLO, params, chat_template_kwargs={"today": today})
    assert replayed.text == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    events = server.client.responses.create(model="m", input="Hello", max_output_tokens=2, stream=True)
    assert min(event.response.today for event in events if hasattr(event, "response")) >= today
    assert library.detokenize(library.chat(HELLO, params)[0].prompt_token_ids).startswith("2024-07-26/26 Jul 2024")
