"""A GPU gives the digests that were recorded on a CPU, with the schedules that it chooses and with each other one."""

import pytest

from tests.support.digest import digests_of
from tests.support.gpu import on_gpu
from tests.support.gpu_schedules import NUM_WAYS_TO_SPLIT, large_gpu, split_attention, use_every_schedule_in_turn
from tests.test_portability import PINNED, arguments_for  # noqa: F401 (a fixture)

QUICK = "int8-cache:llama"


@pytest.mark.parametrize("name", [name if name == QUICK else on_gpu(name) for name in PINNED])
def test_a_gpu_gives_the_recorded_digest(unchecked_gpu, arguments_for, name):  # noqa: F811
    with large_gpu():
        assert digests_of(arguments_for(name), unchecked_gpu) == PINNED[name]


@pytest.mark.slow_cuda
@pytest.mark.parametrize("name", PINNED)
def test_every_schedule_gives_the_recorded_digest(unchecked_gpu, arguments_for, monkeypatch, name):  # noqa: F811
    has_had_all = use_every_schedule_in_turn(monkeypatch)
    split_attention(monkeypatch, 0)
    for _ in range(4):
        assert digests_of(arguments_for(name), unchecked_gpu) == PINNED[name]
        if has_had_all():
            break
    assert has_had_all()


@pytest.mark.slow_cuda
@pytest.mark.parametrize("number", range(1, NUM_WAYS_TO_SPLIT))
@pytest.mark.parametrize("name", ["family:gpt-oss", "family:deepseek-v2", "family:flan-t5", "int8-cache:gemma4"])
def test_finer_splits_of_attention_give_the_recorded_digest(unchecked_gpu, arguments_for, monkeypatch, name, number):  # noqa: F811
    """These have sinks, windows, a latent cache, cross-attention, a position bias and every type of cache."""
    split_attention(monkeypatch, number)
    assert digests_of(arguments_for(name), unchecked_gpu) == PINNED[name]
