"""The app runs in this process, so that its engine can be made to fail."""

import pytest
from starlette.testclient import TestClient

from sametoken.engine.core import EngineCore
from sametoken.entrypoints.server import app, health, text
from sametoken.entrypoints.server.origins import OriginPolicy
from tests.support.engines import record_spans

PATH, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture
def client(llm):
    limits = {"max_queue": 8, "max_body_bytes": 1000, "max_reply_values": 1000}
    routes = app.create_app(llm._engine, name="m", api_key=None, origins=OriginPolicy.of(), **limits)
    with TestClient(routes, raise_server_exceptions=False) as client:
        yield client


@pytest.fixture
def faults(llm):
    """Each entry fails one pass."""
    faults = []
    record_spans(llm, lambda spans: faults and faults.pop() / 0)
    return faults


@pytest.mark.parametrize("stream", [False, True])
def test_health_fails_from_a_fault_in_the_engine_until_a_request_succeeds(client, faults, caplog, stream):
    faults.append(1)
    assert "the engine failed" in client.post(PATH, json=BODY | {"stream": stream}).text
    assert client.get("/health").status_code == 503
    assert client.post(PATH, json=BODY | {"max_tokens": 0}).status_code == 200  # it computes nothing
    assert client.get("/health").json() == {"status": "requests are failing in the engine"}
    assert client.post(PATH, json=BODY).status_code == 200
    assert client.get("/health").status_code == 200
    assert 'sametoken_sequences_total{reason="engine_fault"} 1.0' in client.get("/metrics").text
    caplog.clear()


def test_health_recovers_with_no_requests(client, faults, caplog, monkeypatch):
    monkeypatch.setattr(health, "FAULT_MEMORY_SECONDS", 0)
    faults.append(1)
    assert client.post(PATH, json=BODY).status_code == 500
    assert client.get("/health").status_code == 200
    caplog.clear()


def test_a_route_that_raises_is_counted_as_a_500(client, monkeypatch):
    monkeypatch.setattr(text, "parse_body", lambda data: 1 / 0)
    assert client.post(PATH, json=BODY).status_code == 500
    assert 'sametoken_responses_total{status="500"} 1.0' in client.get("/metrics").text


def test_an_engine_that_cannot_recover_is_reported_and_nobody_waits(client, faults, caplog, monkeypatch):
    monkeypatch.setattr(EngineCore, "recover", lambda *_: 1 / 0)
    faults.append(1)
    assert [client.post(PATH, json=BODY).status_code for _ in range(2)] == [500, 500]
    assert client.get("/health").json() == {"status": "the engine has stopped"}
    assert 'sametoken_sequences_total{reason="engine_fault"} 2.0' in client.get("/metrics").text
    caplog.clear()
