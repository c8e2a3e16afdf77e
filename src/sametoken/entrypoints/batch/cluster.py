"""Runs a job's items on Ray, with one engine in each actor. Ray restarts a lost actor and repeats its work."""

import contextlib
import dataclasses
import itertools
import logging
import os
import sys
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from unittest import mock

from ...config import EngineConfig
from ...errors import ArgumentError, ResourceError, SametokenError
from ...loader.locate import absolute_name
from ...runtime.drafts import BUILT_IN_DRAFTS
from ...runtime.text import TextEngine
from ...utils import machine
from .answers import Item, answer

LOCAL = "local"
_log = logging.getLogger("sametoken")
_DEFAULT_PORT = 6379
_MAX_BLOCK_ROWS = 512
_BLOCKS_PER_WORKER = 4
_MAX_UNWRITTEN_PER_WORKER = 16  # blocks, behind one that is slow
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


class Worker:
    def __init__(self, config: EngineConfig, fingerprint: str, num_workers: int) -> None:
        self._engine = TextEngine.load(config, memory_share(config, num_workers))
        if (found := self._engine.fingerprint) != fingerprint:
            raise SametokenError(f"a worker's {config.model} has the fingerprint {found}, not {fingerprint}")

    def answer(self, items: list[Item]) -> list[dict[str, Any]]:
        return list(answer(self._engine, items))


def memory_share(config: EngineConfig, num_workers: int = sys.maxsize) -> float:
    """A Ray actor's part of its GPU's memory, or of the machine's among all actors of its size that may run there."""
    ray = sys.modules.get("ray")
    if not ray or not ray.is_initialized() or not (context := ray.get_runtime_context()).get_actor_id():
        return 1.0
    if config.is_on_gpu:
        return min(float(context.get_assigned_resources().get("GPU", 1)), 1.0)
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    num_fitting = int(node["Resources"].get("CPU", 1) / context.get_assigned_resources().get("CPU", 1))
    return 1 / max(min(num_fitting, num_workers), 1)


def with_port(address: str) -> str:
    return address if address in (LOCAL, "auto") or ":" in address.rpartition("]")[2] else f"{address}:{_DEFAULT_PORT}"


def run_on_ray(
    address: str, num_workers: int, num_gpus: int, engine: TextEngine, items: Iterator[Item], num_items: int
) -> Generator[dict[str, Any], None, None]:
    """Closes the engine, and has each worker load one like it. `num_gpus` of the workers get a GPU each.

    Items go through Ray, a block at a time, so workers need no access to the input.
    """
    config, fingerprint = _for_workers(engine.config), engine.fingerprint
    if (adapter := engine.manifest.adapter) and adapter.base_model:  # a worker may have cached another commit
        base = absolute_name(adapter.base_model)
        config = dataclasses.replace(config, base_model=base, base_revision=adapter.base_commit)
    engine.close()
    num_on_cpu = num_workers - num_gpus
    with _connected(with_port(address), num_workers, config.threads if num_on_cpu else 1, num_gpus) as num_threads:
        import ray

        def start(worker_config: EngineConfig, **resources: int) -> Any:
            actor = ray.remote(max_restarts=-1, max_task_retries=-1, **resources)(Worker)
            return actor.remote(worker_config, fingerprint, num_on_cpu)

        on_gpu = dataclasses.replace(config, device="cuda")  # Ray shows an actor its own GPU alone
        on_cpu = dataclasses.replace(config, device="cpu", threads=num_threads)
        workers = [start(on_gpu, num_cpus=1, num_gpus=1) for _ in range(num_gpus)]
        workers += [start(on_cpu, num_cpus=num_threads) for _ in range(num_on_cpu)]
        size = max(1, min(_MAX_BLOCK_ROWS, num_items // (_BLOCKS_PER_WORKER * num_workers)))
        try:
            yield from _answers(workers, iter(lambda: list(itertools.islice(items, size)), []))
        except ray.exceptions.RayError as error:
            raise SametokenError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from None


@dataclasses.dataclass(eq=False)
class _Block:
    items: list[Item]
    num_runs: int = 0
    records: Any = None  # Ray's reference to them, once a worker has answered


def _answers(workers: Sequence[Any], blocks: Iterator[list[Item]]) -> Iterator[dict[str, Any]]:
    """In order. A free worker takes the next block, or else one that another is still on, and the first answer counts.

    Every worker gives the same records, so one that is slow, or is lost with its node, does not hold up the job.
    """
    import ray

    calls: dict[Any, tuple[Any, _Block | None]] = {each.__ray_ready__.remote(): (each, None) for each in workers}
    unwritten, following = deque[_Block](), next(blocks, None)
    while following or unwritten:
        (done,), _ = ray.wait(list(calls))
        worker, block = calls.pop(done)
        if block is None:
            ray.get(done)  # raises the error of a worker that could not load
        elif block.records is None:
            block.items, block.records = [], done
        answered = []
        while unwritten and unwritten[0].records is not None:
            answered.append(unwritten.popleft().records)
        if following and len(unwritten) < _MAX_UNWRITTEN_PER_WORKER * len(workers):
            unwritten.append(_Block(following))
            following = next(blocks, None)
        if unanswered := [each for each in unwritten if each.records is None]:
            block = min(unanswered, key=lambda each: each.num_runs)
            block.num_runs += 1
            calls[worker.answer.remote(block.items)] = worker, block
        for records in answered:
            yield from ray.get(records)


def start_local_ray(num_cpus: int) -> None:
    """On the loopback address alone, if Ray has not been imported yet, and talking to nobody else."""
    for name, value in _LOCAL_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import ray

    # With no dashboard, that process only gathers usage statistics. Even told not to, it asks clouds' metadata servers.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(LOCAL, num_cpus=num_cpus, include_dashboard=False, **_QUIET)


@contextlib.contextmanager
def _connected(address: str, num_workers: int, num_threads: int | None, num_gpus: int) -> Iterator[int]:
    """Yields each worker's threads: by default its share of the cluster, if a node has that many."""
    if address == LOCAL:
        start_local_ray(max(machine.num_cores(), num_workers * (num_threads or 1)))
    import ray

    try:
        ray.init(address, ignore_reinit_error=True, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"cannot use Ray at {address}: {str(error).strip().partition(chr(10))[0]}") from None
    try:
        sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        fitting = (count for count in range(max(sizes), 0, -1) if sum(size // count for size in sizes) >= num_workers)
        most_threads, found = next(fitting, 0), int(ray.cluster_resources().get("GPU", 0))
        if address == LOCAL and found < num_gpus:
            raise ResourceError(f"each of {num_gpus} workers needs a GPU, and Ray has {found}")
        if most_threads < (num_threads or 1) or found < num_gpus:  # the cluster may grow
            _log.warning("sametoken: the cluster has no room for %d such workers yet, so the job waits", num_workers)
        yield num_threads or most_threads or 1
    finally:
        ray.shutdown()


def _for_workers(config: EngineConfig) -> EngineConfig:
    """A worker has another working directory, and may have another home."""
    drafts = [each if each in BUILT_IN_DRAFTS else absolute_name(each) for each in config.drafts]
    if not isinstance(where := config.disk_cache, bool) and not os.fspath(where).startswith("~"):
        where = os.path.abspath(where)
    model, base = absolute_name(config.model), absolute_name(config.base_model) if config.base_model else None
    return dataclasses.replace(config, model=model, base_model=base, draft=drafts, disk_cache=where)
