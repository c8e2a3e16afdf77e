import gc
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

cu = pytest.importorskip("cuda.bindings.driver")

from sametoken.backends.cuda import driver, graphs  # noqa: E402
from sametoken.backends.cuda.commands import Copy, Launch  # noqa: E402
from sametoken.backends.cuda.device import find_gpu, has_gpu  # noqa: E402
from sametoken.errors import MissingExtraError, ResourceError  # noqa: E402
from tests.emulator.driver_objects import Gpu  # noqa: E402
from tests.support.affine_ptx import PTX  # noqa: E402
from tests.support.gpu import has_real_gpu  # noqa: E402

RECORD = np.dtype([("token", np.int32), ("logprob", np.float32), ("seed", np.uint64)])


@pytest.fixture
def device(gpu):
    return find_gpu(gpu)


def affine(device, array, factor, term, shared_bytes=32):
    words = [array.address, factor, term, shared_bytes - 32]
    return Launch(device.load(PTX, "affine"), (len(array) // 4, 1, 1), (4, 1, 1), shared_bytes, words)


def current_context():
    return int(driver.call(cu.cuCtxGetCurrent))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.bool_, RECORD])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5, 3)])
def test_arrays_come_back_as_they_went_and_new_ones_are_zero(device, dtype, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    back = device.download(device.upload(values))
    assert (back.shape, back.dtype, back.tobytes()) == (shape, values.dtype, values.tobytes())
    for zeros in (device.download(device.allocate(shape, dtype)), device.pinned(shape, dtype)):
        assert (zeros.shape, zeros.dtype, zeros.tobytes()) == (shape, values.dtype, bytes(values.nbytes))


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array[1:3],
        lambda array: array[-2:99][1:],
        lambda array: array[np.int64(2) :].view(np.uint8),
        lambda array: array.view(RECORD)[:2],
        lambda array: array.reshape(-1)[5:11].reshape((2, 3)),
        lambda array: array.reshape(2, -1, 2).view(np.int64),
    ],
)
def test_views_are_those_of_numpy(device, view):
    values = np.arange(24, dtype=np.int32).reshape(6, 4)
    array, expected = view(device.upload(values)), view(values)
    for name in ("shape", "strides", "dtype", "size", "nbytes", "itemsize"):
        assert getattr(array, name) == getattr(expected, name)
    assert len(array) == len(expected)
    assert device.download(array).tobytes() == expected.tobytes()


def test_views_and_copies_that_would_go_wrong_are_refused(device):
    array, pinned = device.allocate(6, np.int32), device.pinned(12, np.int32)
    assert len(array[4:2]) == len(array[9:]) == 0
    for attempt, message in [
        (lambda: array[::2], "step 1"),
        (lambda: array[1], "only a slice"),
        (lambda: array.view(RECORD), "whole number"),
        (lambda: array.reshape(4, -1), "cannot take the shape"),
        (lambda: array.reshape(-2, -3), "cannot take the shape"),
        (lambda: device.allocate((-2, -3), np.int32), "cannot have the shape"),
        (lambda: device.upload(np.zeros(3, np.int32), array[:2]), "12 bytes cannot be copied into 8"),
        (lambda: device.upload(np.zeros(3, np.int64), array), "cannot convert int64 to int32"),
        (lambda: device.send(np.zeros(6, np.int32), array), "Device.pinned"),
        (lambda: device.send(pinned[::2], array), "contiguous"),
        (lambda: device.copy(array[:4], array[2:]), "overlap"),
        (lambda: device.record([Copy(pinned[:6], pinned[6:])]), "must be on the GPU"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def test_uploaded_values_may_be_strided_or_change_at_once(device):
    target = device.allocate(6, np.int64)
    values = device.pinned(2, np.int64)
    values[:] = 7
    device.upload(np.arange(6)[::-2], target)
    device.upload(values, target[4:])
    values[:] = -1
    assert device.download(target).tolist() == [5, 3, 1, 0, 7, 7]


def test_a_send_neither_waits_nor_copies_on_the_host(emulator, device):
    pinned, first, second = device.pinned(4, np.int32), device.allocate(4, np.int32), device.allocate(4, np.int32)
    emulator.reset_counts()
    device.send(pinned[1:], first)
    device.copy(first[:2], second[2:])
    assert emulator.counts == {"uploads": 1, "upload_bytes": 12, "device_copies": 1, "device_copy_bytes": 8}
    pinned[:] = [1, 2, 3, 4]  # too late for a real GPU, but the stand-in has not started
    assert device.download(second).tolist() == [0, 0, 2, 3]


@pytest.mark.parametrize("max_copy_bytes", [24, 1 << 30])
def test_a_graph_runs_its_commands_in_order_each_time(device, monkeypatch, max_copy_bytes):
    monkeypatch.setattr(graphs, "_MAX_COPY_BYTES", max_copy_bytes)
    inputs, outputs = device.pinned(8, np.int64), device.pinned(8, np.int64)
    first, second = device.allocate(8, np.int64), device.allocate(8, np.int64)
    commands = [Copy(inputs, first), affine(device, first, 3, -(2**62)), affine(device, first[4:], -1, 5)]
    commands += [affine(device, first[:0], 0, 0), Copy(first[:0], second), Copy(first, second), Copy(second, outputs)]
    graph = device.record(commands)
    for start in (0, 100):
        inputs[:] = np.arange(start, start + 8)
        graph.launch()
        device.wait()
        expected = inputs * 3 - 2**62
        assert outputs.tolist() == [*expected[:4], *(5 - expected[4:])]
    device.record([]).launch()


def test_a_step_is_one_graph_launch_and_one_wait(emulator, device):
    pinned, array = device.pinned(4, np.int64), device.allocate(4, np.int64)
    graph = device.record([Copy(pinned, array), *[affine(device, array, 2, 1)] * 3, Copy(array, pinned)])
    emulator.reset_counts()
    graph.launch()
    del graph
    assert not pinned.any()
    device.mark().wait()
    assert pinned.tolist() == [7] * 4
    assert (emulator.counts["graph_launches"], emulator.counts["waits"], emulator.launches) == (1, 1, {"affine": 3})


def test_a_launch_gets_all_the_shared_memory_that_the_gpu_has(device):
    array = device.upload(np.arange(4))
    sizes = (device.max_shared_bytes, 48 * 1024 + 8, 32)
    for graph in [device.record([affine(device, array, 1, 1, size)]) for size in sizes]:
        graph.launch()
    assert device.download(array).tolist() == [3, 4, 5, 6]
    with pytest.raises(ResourceError, match=rf"affine needs \d+ bytes of shared memory, .* {device.max_shared_bytes}"):
        device.record([affine(device, array, 1, 1, device.max_shared_bytes + 8)])


def test_a_launch_that_does_not_suit_its_kernel_is_refused(device):
    function = device.load(PTX, "affine")
    with pytest.raises(ValueError, match="takes 4 parameters, not 3"):
        device.record([Launch(function, (1, 1, 1), (4, 1, 1), 32, [0] * 3)])
    with pytest.raises(ValueError, match="allows 1024 threads"):
        device.record([Launch(function, (1, 1, 1), (64, 32, 1), 32, [0] * 4)])
    with pytest.raises(ValueError, match="no kernel named aff"):
        device.load(PTX, "aff")


def test_the_compilers_log_is_in_the_error(device):
    with pytest.raises(ResourceError, match=r"(?s)could not compile.*INVALID_PTX.*frobnicate"):
        device.load(PTX.replace("ret;", "frobnicate.u32 %r0, %r1;"), "affine")


def test_events_time_the_work_between_them(device):
    array = device.allocate(4, np.int64)
    graph = device.record([affine(device, array, 1, 1)])
    start = device.mark()
    graph.launch()
    end = device.mark()
    while (seconds := end.seconds_since(start)) is None:
        pass
    assert seconds > 0


def test_an_event_has_no_time_until_it_is_reached_and_is_then_reused(emulator, device):
    for _ in range(5):
        start, end = device.mark(), device.mark()
        assert end.seconds_since(start) is None
        end.wait()
        assert end.seconds_since(start) == 0
        del start, end
    assert emulator.counts["events"] == 2


def test_memory_is_freed_with_its_last_view_and_after_the_work_that_uses_it(emulator):
    gc.collect()
    with emulator.machine() as gpu:
        device, num_pinned = find_gpu("cuda"), len(emulator.pinned)
        pinned, part = device.pinned(8, np.int64)[4:], device.upload(np.arange(8))[4:]
        result = device.allocate(8, np.int64)
        pinned[:] = 9
        assert (device.free_bytes(), len(emulator.pinned)) == (gpu.total_bytes - 128, num_pinned + 1)
        device.copy(part, result)
        del part
        device.send(pinned, result[4:])
        del pinned
        assert (gpu.used_bytes, len(emulator.pinned)) == (64, num_pinned)
        assert device.download(result).tolist() == [4, 5, 6, 7, 9, 9, 9, 9]


def test_a_device_leaves_only_its_context_and_kernels_behind(emulator):
    with emulator.machine() as gpu:
        device = find_gpu("cuda")
        array = device.allocate(4, np.int64)
        device.record([affine(device, array, 1, 1)]).launch()
        device.mark()
        del device, array
        left = [type(thing).__name__ for thing in emulator.objects.values() if getattr(thing, "gpu", None) is gpu]
        assert (sorted(left), gpu.used_bytes, gpu.error) == (["Function", "Module"], 0, None)


def test_threads_use_and_free_what_others_made_and_keep_no_context(gpu, device):
    barrier, arrays = threading.Barrier(4), [device.upload(np.arange(4)) for _ in range(4)]

    def work(index):
        mine = device if index % 2 else find_gpu(gpu)
        barrier.wait()
        array = arrays.pop()
        mine.record([affine(mine, array, index, 1)]).launch()
        values = mine.download(array).tolist()
        del array
        return values, current_context()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [([index * at + 1 for at in range(4)], 0) for index in range(4)]


def test_several_gpus_work_side_by_side_and_leave_the_callers_context_current(emulator):
    with emulator.machine(Gpu("First"), Gpu("Second", num_multiprocessors=7)):
        devices = [find_gpu(name) for name in ("cuda", "cuda:0", "cuda:1")]
        assert [(device.model, device.num_multiprocessors) for device in devices[1:]] == [("First", 4), ("Second", 7)]
        context = driver.call(cu.cuDevicePrimaryCtxRetain, 1)
        driver.call(cu.cuCtxPushCurrent, context)
        try:
            for device in devices:
                array = device.upload(np.arange(4))
                device.record([affine(device, array, 2, 0)]).launch()
                assert device.download(array).tolist() == [0, 2, 4, 6]
                with pytest.raises(ResourceError):
                    device.allocate(10**10, np.uint8)
                assert current_context() == int(context)
        finally:
            cu.cuCtxPopCurrent()
        assert emulator.counts["modules"] == 2


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([], {"is_visible": False}, "needs a GPU, and the driver finds none. Check nvidia-smi"),
        ([], {"version": 11080}, "supports only CUDA 11.8, and sametoken needs 12.0. Install"),
        ([], {"init_error": "STUB_LIBRARY"}, "stub.*LD_LIBRARY_PATH"),
        ([], {"init_error": "SYSTEM_DRIVER_MISMATCH"}, "Reboot"),
        ([], {"init_error": "NOT_INITIALIZED"}, "forked.*spawn"),
        ([Gpu("Tesla T4", (7, 5))], {}, "the Tesla T4 has compute capability 7.5, and the kernels need 8.0"),
    ],
)
def test_a_machine_that_will_not_do_is_explained(emulator, gpus, settings, message):
    assert has_gpu()
    with emulator.machine(*gpus, **settings):
        assert not has_gpu()
        with pytest.raises(ResourceError, match=message):
            find_gpu("cuda")


def test_too_few_gpus_are_explained(gpu):
    with pytest.raises(ResourceError, match="device='cuda:99' needs 100 GPUs, and the driver finds only"):
        find_gpu("cuda:99")


def test_missing_bindings_are_explained(monkeypatch):
    monkeypatch.setattr(driver, "cu", None)
    assert not has_gpu()
    with pytest.raises(MissingExtraError, match="`cuda` extra"):
        find_gpu("cuda")


def test_the_oldest_driver_that_is_accepted_has_every_function(emulator):
    with emulator.machine(version=12080 if cu.CUDA_VERSION >= 13000 else 12000):
        device = find_gpu("cuda")
        pinned, array, start = device.pinned(4, np.int64), device.upload(np.arange(4)), device.mark()
        device.record([affine(device, array, 1, 1, 50_000), Copy(array, pinned)]).launch()
        end = device.mark()
        end.wait()
        assert end.seconds_since(start) > 0
        assert pinned.tolist() == device.download(array).tolist() == [1, 2, 3, 4]


def test_a_driver_too_old_for_the_bindings_or_the_ptx_is_explained(emulator, monkeypatch):
    monkeypatch.setattr(cu, "CUDA_VERSION", 13000)
    advice = r'only CUDA 12.6, .* 580 or later, or run: pip install "cuda-bindings>=12.8,<13"'
    with emulator.machine(version=12060), pytest.raises(ResourceError, match=advice):
        find_gpu("cuda")
    with emulator.machine(max_ptx_version=(6, 5)), pytest.raises(ResourceError, match=r"too old .* 580 or later"):
        find_gpu("cuda").load(PTX, "affine")


def test_too_little_memory_is_explained_once_garbage_is_collected(emulator):
    with emulator.machine(Gpu(total_bytes=3_000_000), max_pinned_bytes=0):
        device = find_gpu("cuda")
        cycle = [device.allocate(2_000_000, np.uint8)]
        cycle.append(cycle)
        with pytest.raises(ResourceError, match=r"no room for 2.5 MB more, as 1.0 MB is free. Lower cache_tokens"):
            device.allocate(2_500_000, np.uint8)
        del cycle
        assert len(device.allocate(2_500_000, np.uint8)) == 2_500_000
        with pytest.raises(ResourceError, match=r"cannot lock 4.0 MB more"):
            device.pinned(1_000_000, np.int32)


def test_a_fault_is_reported_at_the_next_wait_and_from_then_on(emulator, device, capsys):
    array = device.allocate(4, np.int64)
    device.record([Launch(device.load(PTX, "affine"), (2, 1, 1), (4, 1, 1), 32, [array.address, 1, 1, 0])]).launch()
    end = device.mark()
    for attempt in (end.wait, lambda: end.seconds_since(end), device.wait, lambda: device.allocate(1, np.uint8)):
        with pytest.raises(ResourceError, match=r"a kernel failed .* Restart the process .*ILLEGAL_ADDRESS"):
            attempt()
    assert "fault in affine" in capsys.readouterr().err
    assert current_context() == 0
    assert len(emulator.recover()) == 1


@pytest.mark.filterwarnings("error")  # as an error in a finaliser would give
def test_a_lost_device_is_explained_and_its_arrays_go_quietly(emulator):
    with emulator.machine():
        device = find_gpu("cuda")
        array = device.allocate(4, np.int64)
        emulator.lose_device()
        with pytest.raises(ResourceError, match=r"was lost .* restart the process"):
            device.download(array)
        del array, device


def run_python(code):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_fork_is_explained_and_neither_it_nor_the_exit_frees_anything(gpu):
    output = run_python(f"""
        import os, sys
        import tests.emulator
        from sametoken.backends.cuda.device import find_gpu, has_gpu
        from sametoken.errors import ResourceError

        def in_child(*attempts):
            if not os.fork():
                for attempt in attempts:
                    try:
                        print(attempt(), flush=True)
                    except ResourceError as error:
                        print("spawn" in str(error) and "refused", flush=True)
                sys.exit()
            assert os.wait()[1] == 0

        {has_real_gpu()} or tests.emulator.install()
        in_child(has_gpu)
        device = find_gpu("cuda")
        arrays = [device.allocate(2, "i4"), device.pinned(2, "i4"), device.record([]), device.mark()]
        in_child(has_gpu, device.mark, lambda: find_gpu("cuda"), arrays.clear)
        print(device.download(arrays[0]), "torch" in sys.modules)
    """)
    assert output.splitlines() == ["True", "False", "refused", "refused", "None", "[0 0] False"]


def test_a_missing_driver_is_explained(emulator):
    output = run_python("""
        import ctypes
        from sametoken.backends.cuda.device import find_gpu, has_gpu
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            try:
                print(has_gpu())
                find_gpu("cuda")
            except Exception as error:
                print(repr(error))
        else:
            print("present")
    """)
    if output == "present\n":
        pytest.skip("this machine has a driver")
    assert output.startswith("False\nResourceError(")
    assert "Install NVIDIA's driver, version 580 or later" in output
