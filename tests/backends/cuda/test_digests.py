"""A GPU gives the digests that were recorded on a CPU, with the schedules that it chooses and with each other one."""

import pytest

from tests.support.digest import digests_of
from tests.support.gpu import on_gpu
from tests.support.gpu_schedules import NUM_SCHEDULES, force_schedule, large_gpu
from tests.test_portability import PINNED, arguments_for  # noqa: F401 (a fixture)

QUICK = "int8-cache:llama"
# Between them, these have every type of weights and of cache, with experts and without.
FORCED = [name for name in PINNED if not name.startswith("family:") or name in ("family:mxfp4", "family:deepseek-v2")]


@pytest.mark.parametrize("name", [name if name == QUICK else on_gpu(name) for name in PINNED])
def test_a_gpu_gives_the_recorded_digest(unchecked_gpu, arguments_for, name):  # noqa: F811
    with large_gpu():
        assert digests_of(arguments_for(name), unchecked_gpu) == PINNED[name]


@pytest.mark.slow_cuda
@pytest.mark.parametrize("schedule", range(NUM_SCHEDULES))
@pytest.mark.parametrize("name", FORCED)
def test_each_schedule_gives_the_recorded_digest(unchecked_gpu, arguments_for, monkeypatch, name, schedule):  # noqa: F811
    force_schedule(monkeypatch, schedule)
    assert digests_of(arguments_for(name), unchecked_gpu) == PINNED[name]
