"""Who may use the server, and what one user can learn of another."""

import contextlib
import json

import pytest

from sametoken import SametokenError
from sametoken.entrypoints.server.origins import OriginPolicy
from tests.support.server import KEY, serving

CHAT, PAGE = "/v1/chat/completions", "https://app.example"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


@pytest.fixture(scope="module")
def server(checkpoint):
    with serving(checkpoint(), "--threads", 1, "--draft", "lookup", "--draft-tokens", 5) as server:
        yield server


@pytest.fixture(scope="module")
def shared(checkpoint):
    flags = ["--api-key", "key", "--allow-origin", "https://App.example:443/", "--allow-host", "*.llm.example"]
    with serving(checkpoint(), "--threads", 1, *flags) as server:
        yield server


def answer(server, *request, **options):
    """The status and headers."""
    with contextlib.closing(server.send(*request, **options)) as connection:
        response = connection.getresponse()
        response.read()
        return response.status, response.headers


@pytest.mark.parametrize("field", ["user", "safety_identifier", "cache_salt"])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses"])
def test_only_the_same_user_finds_a_prompt_cached(server, path, field):
    text = f"{path[4:6]} {field} is a secret that is long enough to fill some pages"
    body = {
        CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": 8},
        "/v1/completions": {"prompt": text, "max_tokens": 8},
        "/v1/responses": {"input": text, "max_output_tokens": 8},
    }[path] | {"seed": 1, "return_token_ids": True}
    replies = [json.loads(server.fetch(path, body | {field: name})[1]) for name in ("ann", "bob", None, "ann")]
    details = [each["usage"].get("prompt_tokens_details") or each["usage"]["input_tokens_details"] for each in replies]
    assert [each["cached_tokens"] > 0 for each in details] == [False, False, False, True]
    assert len({str(each.get("choices", [each])[0]["token_ids"]) for each in replies}) == 1


def test_the_chunks_of_a_stream_do_not_tell_what_another_user_was_told(server):
    def num_chunks(user):
        body = {**HELLO, "max_tokens": 40, "choice": ["PIN-7391XQZ054"], "temperature": 0, "user": user, "stream": True}
        return server.fetch(CHAT, body)[1].count("data:")

    first, other, again = map(num_chunks, ("ann", "bob", "ann"))
    assert first == other > again


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://localhost:1", "http://127.0.0.1.example"])
def test_a_web_page_is_refused(server, origin):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"):
        status, text = server.fetch(CHAT, HELLO, {"Origin": origin, "Content-Type": kind})
        assert (status, "--allow-origin" in json.loads(text)["error"]["message"]) == (403, True)
    assert server.fetch("/v1/models", None, {"Origin": origin})[0] == 403
    assert answer(server, CHAT, None, {"Origin": origin, **PREFLIGHT}, method="OPTIONS")[0] == 403


@pytest.mark.parametrize("host", ["other.example:8000", "localhost.example", "127.0.0.1.example", "a@localhost", "["])
def test_a_foreign_host_is_refused(server, host):
    for path, body in ((CHAT, HELLO), ("/metrics", None), ("/health", None)):
        status, text = server.fetch(path, body, {"Host": host})
        assert (status, "--allow-host" in text) == (403, True)


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:9", "127.0.0.1:9", "[::1]:9", "0.0.0.0:9", "a.localhost"])
def test_local_clients_are_served(server, host):
    assert server.fetch(CHAT, HELLO, {"Host": host})[0] == 200
    assert server.fetch(CHAT, HELLO, {"Host": host, "Origin": f"http://{host.lower()}"})[0] == 200


def test_an_allowed_page_passes_its_preflight_and_can_read_answers_and_errors(shared):
    status, headers = answer(shared, CHAT, None, {"Origin": PAGE, **PREFLIGHT}, method="OPTIONS")
    assert (status, headers["access-control-allow-origin"]) == (200, PAGE)
    assert headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    for body, key, wanted in ((HELLO, KEY, 200), ({**HELLO, "stream": True}, KEY, 200), ({}, KEY, 400), ({}, {}, 401)):
        status, headers = answer(shared, CHAT, body, {"Origin": PAGE, **key})
        assert (status, headers["access-control-allow-origin"]) == (wanted, PAGE)
    assert shared.fetch(CHAT, HELLO, {"Origin": f"{PAGE}.other.example", **KEY})[0] == 403


def test_an_allowed_host_is_served_beside_the_local_ones(shared):
    hosts = ("a.llm.example:443", "localhost", "allm.example")
    assert [shared.fetch(CHAT, HELLO, {"Host": host, **KEY})[0] for host in hosts] == [200, 200, 403]


def test_with_a_key_only_health_is_open(shared):
    paths = [*json.loads(shared.fetch("/openapi.json", None, KEY)[1])["paths"], "/openapi.json"]
    assert {path for path in paths if shared.fetch(path)[0] != 401} == {"/health"}
    assert shared.fetch("/metrics", None, KEY)[0] == 200


@pytest.mark.parametrize(
    ("flags", "address", "headers", "code"),
    [
        ({}, "192.0.2.1", {"host": "llm.example"}, None),
        ({}, "192.0.2.1", {"host": "rebound.example", "origin": "http://rebound.example"}, "origin_not_allowed"),
        ({}, "::ffff:127.0.0.1", {"host": "rebound.example"}, "host_not_allowed"),
        ({}, "::1", {"host": "rebound.example"}, "host_not_allowed"),
        ({}, "127.0.0.1", {}, None),
        ({"listening_on": "Mine.example"}, "127.0.0.1", {"host": "mine.example"}, None),
        ({"hosts": ["llm.example:80"]}, "192.0.2.1", {"host": "llm.example", "origin": "https://llm.example"}, None),
        ({"hosts": ["llm.example"]}, "192.0.2.1", {"host": "rebound.example"}, "host_not_allowed"),
        ({"hosts": ["*"]}, "127.0.0.1", {"host": "any.example"}, None),
        ({"hosts": ["*"]}, "127.0.0.1", {"host": "a.example", "origin": "http://a.example"}, "origin_not_allowed"),
        ({"origins": ["*"]}, "127.0.0.1", {"host": "localhost", "origin": "null"}, None),
    ],
)
def test_the_policy_goes_by_the_address_that_a_request_arrived_on(flags, address, headers, code):
    scope = {"server": (address, 80), "headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
    assert getattr(OriginPolicy.of(**flags).refusal(scope), "code", None) == code


@pytest.mark.parametrize(
    "flags", [{"origins": ["app.example"]}, {"origins": [f"{PAGE}/chat"]}, {"hosts": [PAGE]}, {"hosts": ["a,b"]}]
)
def test_a_flag_that_could_never_match_is_refused(flags):
    with pytest.raises(SametokenError, match="must be like"):
        OriginPolicy.of(**flags)
