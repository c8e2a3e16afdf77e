"""How a server treats a small request and `/health` while another client sends a hostile or huge one.

    python -m benchmarks.isolation

The model is a tiny random one with a context of 16,384, so the server's own work shows.
Every other small request has a schema. Memory is the peak of the server and its child processes together.
"""

import contextlib
import gc
import http.client
import itertools
import json
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from tests.support.checkpoints import write_checkpoint
from tests.support.hostile import ENDLESS_SCHEMA, chain_schema
from tests.support.server import serving

from .turns import verdict

PATH, SMALL = "/v1/completions", {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
MANY = {"prompt": "b", "n": 128, "ignore_eos": True}
CASES: dict[str, list[dict[str, Any]]] = {  # the bodies of each are sent at once
    "a chain of 3,000 references": [SMALL | {"ignore_eos": False, "json_schema": chain_schema(3000)}],
    "six schemas that never compile": [{"prompt": "a", "json_schema": ENDLESS_SCHEMA | {"title": t}} for t in "abcdef"],
    "1,390,000 ids and a string": [{"prompt": [1] * 1_390_000 + ["a"]}],
    "a prompt of 600 KB": [{"prompt": "the word " * 66_667}],
    "a million empty lists": [{"prompt": [[]] * 1_000_000}],
    "a reply of 800,000 log-probabilities": [MANY | {"max_tokens": 300, "logprobs": 20}],
    "two unread streams of 8 prompts with n=128": [
        MANY | {"prompt": ["b"] * 8, "max_tokens": 32, "logprobs": 20, "stream": True}
    ]
    * 2,
    "n=128": [MANY | {"max_tokens": 400}],
    "a prompt of 8,000 tokens": [{"prompt": [2 + n * n % 281 for n in range(8000)], "max_tokens": 1}],
}


def slowest(action: Callable[[], Any], is_done: threading.Event) -> float:
    longest = 0.0
    while not longest or not is_done.wait(0.02):
        start = time.perf_counter()
        action()
        longest = max(longest, time.perf_counter() - start)
    return longest


def measure(server: Any, name: str, bodies: list[dict[str, Any]]) -> None:
    process, peak, is_done = psutil.Process(server.process.pid), [0], threading.Event()
    data = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]

    smalls = itertools.cycle([SMALL, SMALL | {"ignore_eos": False, "json_schema": {"type": "array"}}])

    def expect_success(*request: Any) -> None:
        if (answer := server.fetch(*request))[0] != 200:
            raise RuntimeError(answer)

    def note_memory() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak.append(sum(each.memory_info().rss for each in (process, *process.children())))

    def send(body: bytes) -> http.client.HTTPResponse:
        response: http.client.HTTPResponse = server.send(PATH, body).getresponse()
        while not bodies[0].get("stream") and response.read(1 << 16):
            pass
        return response

    with ThreadPoolExecutor(len(bodies) + 3) as pool:
        start, large = time.perf_counter(), [pool.submit(send, each) for each in data]
        watchers = (lambda: expect_success("/health"), lambda: expect_success(PATH, next(smalls)), note_memory)
        health, small, _ = (pool.submit(slowest, each, is_done) for each in watchers)
        try:
            responses = [each.result() for each in large]
            while bodies[0].get("stream"):
                time.sleep(1)
                if server.metric("sametoken_sequences_running") <= 1:
                    break
            seconds = time.perf_counter() - start
            time.sleep(2 * bool(bodies[0].get("stream")))  # the engine is idle, and the streams are still unread
        finally:
            is_done.set()
    for response in responses:
        response.close()
    is_met = health.result() < 0.2 and small.result() < max(seconds / 10, 1) and max(peak) < 1e9
    print(
        f"{name}: {responses[0].status} in {seconds:.2f} s. At worst, /health {health.result():.3f} s,"
        f" 2 tokens {small.result():.3f} s, {max(peak) / 1e6:.0f} MB",
        verdict("0.2 s; a tenth or 1 s; 1 GB", is_met),
    )


def main() -> None:
    gc.freeze()  # or this process's own collections, of all that torch has made, would count as the server's delays
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write_checkpoint(Path(folder), "llama", max_position_embeddings=16384)) as server,
    ):
        server.fetch(PATH, SMALL)
        for name, bodies in CASES.items():
            measure(server, name, bodies)


if __name__ == "__main__":
    main()
