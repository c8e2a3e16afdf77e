import subprocess
import sys
from types import SimpleNamespace

import pytest

from sametoken.config import EngineConfig
from sametoken.entrypoints.batch.cluster import _answers, _for_workers, memory_share


@pytest.mark.parametrize("where", [True, False, "~/cache", "cache"])
def test_workers_in_another_directory_use_the_same_model_and_disk_cache(tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    config, model = _for_workers(EngineConfig("model", draft=["lookup", "model"], disk_cache=where)), tmp_path / "model"
    assert (config.model, list(config.drafts)) == (str(model), ["lookup", str(model)])
    assert config.disk_cache == (str(tmp_path / "cache") if where == "cache" else where)
    assert _for_workers(EngineConfig("owner/adapter", base_model="model")).base_model == str(model)


class FakeRay:
    """Its clock jumps to the end of the earliest call. A worker's calls take so many seconds, or never end."""

    def __init__(self):
        self.now, self.num_calls = 0, 0

    def worker(self, seconds):
        def call(seconds, result):
            self.num_calls += 1
            return self.now + seconds, self.num_calls, result

        ready, answer = lambda: call(0, None), lambda items: call(seconds, tuple(items))
        return SimpleNamespace(__ray_ready__=SimpleNamespace(remote=ready), answer=SimpleNamespace(remote=answer))

    def wait(self, calls):
        self.now = min(calls)[0]
        assert self.now < float("inf"), "the job hangs"
        return [min(calls)], None

    def get(self, call):
        return call[2]


@pytest.mark.parametrize("num_blocks", [1, 2, 500])
@pytest.mark.parametrize("slow", [1, 7, 1000, float("inf")])
def test_a_slow_or_lost_worker_neither_holds_up_a_job_nor_lets_its_rows_pile_up(monkeypatch, slow, num_blocks):
    monkeypatch.setitem(sys.modules, "ray", ray := FakeRay())
    read, written = [], []
    blocks = (read.append(number) or [number] for number in range(num_blocks))
    for record in _answers([ray.worker(slow), ray.worker(1)], blocks):
        written.append(record)
        assert len(read) - len(written) < 40
    assert written == list(range(num_blocks))
    assert ray.now <= min(num_blocks, num_blocks / (1 + 1 / slow) + 2)


@pytest.mark.parametrize(("resources", "share"), [({"GPU": 0.25}, 0.25), ({"GPU": 2}, 1), ({"CPU": 1}, 1)])
def test_an_actor_with_a_part_of_a_gpu_sizes_its_cache_by_that_part(monkeypatch, resources, share):
    context = SimpleNamespace(get_actor_id=lambda: "actor", get_assigned_resources=lambda: resources)
    ray = SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context)
    monkeypatch.setitem(sys.modules, "ray", ray)
    assert memory_share(EngineConfig("model", device="cuda")) == share


MIXED = """
import functools, os, sys
from sametoken.entrypoints import cli
from sametoken.entrypoints.batch import cluster
os.environ.update(cluster._LOCAL_ENVIRONMENT)
import ray

class Worker(cluster.Worker):
    def __init__(self, config, *others):
        from tests.support.gpu import has_real_gpu, install
        has_real_gpu() or install()
        super().__init__(config, *others)

    def answer(self, items):
        import pathlib
        from tests.support.server import wait_until
        pathlib.Path(FOLDER, self._engine.config.device).touch()
        wait_until(lambda: all(pathlib.Path(FOLDER, each).exists() for each in ("cpu", "cuda")), 200)
        return super().answer(items)

def start(num_cpus, start=cluster.start_local_ray, init=ray.init):
    ray.init = functools.partial(init, num_gpus=1)
    start(num_cpus)
    ray.init = init

FOLDER, cluster.Worker, cluster.start_local_ray = sys.argv.pop(), Worker, start
cli.main()
"""


@pytest.mark.slow_cuda
def test_a_cpu_worker_and_a_gpu_worker_share_a_job_and_write_the_same_bytes(gpu, run, checkpoint, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Row {number}\n" for number in range(8)))
    command = ["batch", checkpoint(), tmp_path / "in.txt", "--max-tokens", 4, "--temperature", 1, "-o"]
    run(*command, tmp_path / "alone.jsonl")
    mixed = [*command, tmp_path / "mixed.jsonl", "--ray", "--workers", 2, "--gpu-workers", 1, tmp_path]
    result = subprocess.run(
        [sys.executable, "-c", MIXED, *map(str, mixed)], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "mixed.jsonl").read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-workers 1", "--gpu-workers needs --ray"),
        ("--ray --workers 2 --gpu-workers 3", "--gpu-workers is 3, but there are only 2 --workers"),
    ],
)
def test_gpu_workers_are_some_of_rays_workers(run, flags, message):
    assert message in run("batch", "model", "in.txt", "-o", "out.jsonl", *flags.split()).err
