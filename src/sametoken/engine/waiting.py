"""Waiting for requests on the caller's thread. Leaving early, for whatever reason, cancels them."""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

from ..results import Delta
from .request import Request
from .thread import EngineThread

T = TypeVar("T")


def run_to_end(engine: EngineThread, requests: Sequence[Request], on_finish: Callable[[int], None]) -> None:
    finished: SimpleQueue[Request] = SimpleQueue()

    def listen(request: Request) -> None:
        if request.finish_reason:
            finished.put(request)

    for request in requests:
        request.listener = listen
    try:
        engine.submit(requests)
        for _ in requests:
            finished.get()
            on_finish(1)
    except BaseException:
        engine.cancel(requests)
        raise


def run_scripts(
    engine: EngineThread, scripts: Iterable[Generator[Sequence[Request], None, T]], max_open: int
) -> Generator[tuple[int, T], None, None]:
    """Each script's number and result, as they end. A script yields requests, and goes on when they have ended."""
    unstarted, finished = enumerate(scripts), SimpleQueue[Request]()
    opened = dict(islice(unstarted, max_open))
    ready, owners = list(opened), dict[Request, int]()

    def listen(request: Request) -> None:
        if request.finish_reason:
            finished.put(request)

    try:
        while opened:
            if not ready:
                number = owners.pop(finished.get())
                ready += [] if number in owners.values() else [number]
                continue
            number = ready.pop(0)
            try:
                requests = next(opened[number])
            except StopIteration as stop:
                del opened[number]
                for following, script in islice(unstarted, 1):
                    opened[following] = script
                    ready.append(following)
                yield number, stop.value
                continue
            for request in requests:
                request.listener, owners[request] = listen, number
            engine.submit(requests)
    finally:
        engine.cancel(list(owners))
        for script in opened.values():
            script.close()


def stream(engine: EngineThread, requests: Sequence[Request]) -> Generator[Delta, None, None]:
    """The engine does not wait for the reader: deltas queue up until they are read."""
    deltas: SimpleQueue[Delta] = SimpleQueue()
    num_sent = [0] * len(requests)

    def listen(request: Request) -> None:
        index = request.order.choice_number
        picks, num_sent[index] = request.picks[num_sent[index] :], len(request.picks)
        delta = Delta(
            index=index,
            text=request.text.take() if request.text else "",
            token_ids=[pick.token_id for pick in picks],
            logprobs=[pick.logprob for pick in picks],
            top_logprobs=request.top_logprobs(picks),
            completion=request.completion() if request.finish_reason else None,
        )
        deltas.put(delta)

    for request in requests:
        request.listener = listen
    try:
        engine.submit(requests)
        num_open = len(requests)
        while num_open:
            delta = deltas.get()
            num_open -= delta.completion is not None
            yield delta
    except BaseException:
        engine.cancel(requests)
        raise
