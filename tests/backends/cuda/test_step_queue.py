"""The queue of a step's work when a step fails, or another thread uses the device."""

import threading

import numpy as np
import pytest

from sametoken import LLM
from sametoken.backends.cuda.device import Device, find_gpu
from sametoken.backends.cuda.step_queue import StepQueue
from sametoken.backends.devices import create_backend
from sametoken.backends.interface import Rows
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings
from sametoken.errors import ResourceError
from tests.backends.cuda.test_sampler import result_with
from tests.backends.cuda.test_steps import OPTIONS, PROMPTS
from tests.support.engines import exactly
from tests.support.graphs import trace


def fail_once(monkeypatch, method, error):
    def fail(*_):
        monkeypatch.setattr(Device, method, real)
        raise error

    real = getattr(Device, method)
    monkeypatch.setattr(Device, method, fail)


@pytest.mark.parametrize(("method", "error"), [("record", ResourceError), ("wait_for_started", KeyboardInterrupt)])
def test_a_pass_that_failed_is_not_waited_for_to_time_later_ones(gpu, monkeypatch, method, error):
    result = result_with(gpu, np.float32([[0, 1]]))
    (token,) = result.sample_later([SamplingMetadata(0, SamplingSettings())], 2)
    fail_once(monkeypatch, method, error)
    with pytest.raises(error):
        token.result()
    assert result.seconds() == 0
    with pytest.raises(RuntimeError, match="has failed"):
        token.result()


def test_a_copy_comes_after_the_work_that_another_thread_is_starting(gpu, monkeypatch):
    device, found = find_gpu(gpu), []
    queue, array, record = StepQueue(device), device.allocate(1, np.int32), device.record
    reader = threading.Thread(target=lambda: found.extend(device.download(array)))

    def slow_record(commands):
        reader.start()
        reader.join(0.3)
        return record(commands)

    monkeypatch.setattr(device, "record", slow_record)
    queue.write_rows(np.int32([[7]]), np.int64([array.address]))
    queue.submit()
    reader.join()
    assert found == [7]


def test_a_table_may_be_freed_once_a_fixed_pass_has_returned(gpu):
    backend, x = create_backend(gpu), np.ones((2, 16), np.float32)
    run = backend.compile_fixed(trace(lambda graph, x: graph.scale(x, 2.0), 2, 16), {})
    run(x, kept={"y": Rows(backend.allocate_rows(2, 16), range(2))})
    assert (run(x)["y"] == 2).all()


@pytest.mark.slow_cuda
def test_a_text_encoder_has_started_before_any_drafter_can_hide_its_failure(checkpoint, unchecked_gpu):
    def watch(core):
        core._draft = lambda batch: held_back.append(core.runner.backend._device.before_next_work)

    held_back = []
    with LLM(checkpoint("t5"), device="cuda", draft=None, **OPTIONS) as llm:
        llm._engine.client.call(watch)
        llm.generate(PROMPTS, exactly(2))
    assert set(held_back) == {None}
