"""The stand-in refuses what NVIDIA's driver refuses, and exposes what that may expose."""

import ctypes

import numpy as np
import pytest

from sametoken.backends.cuda.device import has_gpu
from sametoken.backends.cuda.driver import call
from tests.support.affine_ptx import PTX
from tests.support.gpu import has_real_gpu

cu = pytest.importorskip("cuda.bindings.driver")


@pytest.fixture
def stream(emulator):
    with emulator.machine():
        call(cu.cuInit, 0)
        call(cu.cuCtxPushCurrent, call(cu.cuDevicePrimaryCtxRetain, 0))
        yield call(cu.cuStreamCreate, 1)
        call(cu.cuCtxPopCurrent)


@pytest.fixture
def function(stream):
    return call(cu.cuModuleGetFunction, call(cu.cuModuleLoadDataEx, PTX.encode() + b"\0", 0, [], []), b"affine")


def status(results):
    return results[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def add_kernel(graph, function, words, earlier=(), shared_bytes=8, grid=1):
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.sharedMemBytes, node.gridDimY = function, shared_bytes, grid
    node.gridDimX = node.gridDimZ = node.blockDimX = node.blockDimY = node.blockDimZ = 1
    node.kernelParams = (tuple(words), (ctypes.c_int64,) * 4)
    return cu.cuGraphAddKernelNode(graph, list(earlier), len(earlier), node)


def test_calls_need_a_context_and_live_handles(stream):
    context = call(cu.cuCtxPopCurrent)
    assert status(cu.cuMemAlloc(8)) == status(cu.cuStreamSynchronize(stream)) == "INVALID_CONTEXT"
    call(cu.cuCtxPushCurrent, context)
    assert status(cu.cuEventQuery(int(stream))) == "INVALID_HANDLE"
    call(cu.cuStreamDestroy, stream)
    assert status(cu.cuStreamSynchronize(stream)) == "INVALID_HANDLE"
    assert status(cu.cuMemAllocManaged(8, 1)) == "NOT_SUPPORTED"


def test_copies_must_stay_inside_their_allocations(stream):
    device, host = int(call(cu.cuMemAlloc, 16)), call(cu.cuMemHostAlloc, 16, 0)
    assert status(cu.cuMemcpyHtoDAsync(device, host, 16, stream)) == "SUCCESS"
    assert status(cu.cuMemcpyHtoDAsync(device + 1, host, 16, stream)) == "INVALID_VALUE"
    assert status(cu.cuMemcpyDtoHAsync(host + 1, device, 16, stream)) == "INVALID_VALUE"
    assert status(cu.cuMemsetD8Async(device, 0, 17, stream)) == "INVALID_VALUE"


def test_a_large_memset_clears_exactly_its_range(emulator, stream):
    size = 3 << 20
    address = int(call(cu.cuMemAlloc, size))
    call(cu.cuMemsetD8Async, address, 7, size, stream)
    call(cu.cuMemsetD8Async, address + 1, 0, size - 2, stream)
    call(cu.cuStreamSynchronize, stream)
    assert np.flatnonzero(emulator.memory.view(address, size)).tolist() == [0, size - 1]


@pytest.mark.parametrize("side", ["device", "host"])
def test_memory_that_is_freed_before_its_work_runs_is_a_fault(stream, side):
    device, host = call(cu.cuMemAlloc, 16), call(cu.cuMemHostAlloc, 16, 0)
    call(cu.cuMemcpyHtoDAsync, device, host, 16, stream)
    call(*((cu.cuMemFree, device) if side == "device" else (cu.cuMemFreeHost, host)))
    assert status(cu.cuStreamSynchronize(stream)) == status(cu.cuMemAlloc(8)) == "ILLEGAL_ADDRESS"


def test_a_launch_must_keep_to_the_limits_of_sm_86(function):
    graph, words = call(cu.cuGraphCreate, 0), [0] * 4
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert [status(add_kernel(graph, function, words, grid=grid)) for grid in (0, 65536)] == ["INVALID_VALUE"] * 2
    assert status(add_kernel(graph, function, words, shared_bytes=48 * 1024)) == "SUCCESS"
    assert status(add_kernel(graph, function, words, shared_bytes=48 * 1024 + 1)) == "INVALID_VALUE"
    assert status(cu.cuFuncSetAttribute(function, attribute, 99 * 1024 + 1)) == "INVALID_VALUE"
    call(cu.cuFuncSetAttribute, function, attribute, 99 * 1024)
    assert status(add_kernel(graph, function, words, shared_bytes=99 * 1024)) == "SUCCESS"


@pytest.mark.parametrize(("is_chained", "expected"), [(True, {2}), (False, {1, 2})])
def test_only_dependencies_order_the_nodes_of_a_graph(stream, function, is_chained, expected):
    graph, address, result = call(cu.cuGraphCreate, 0), int(call(cu.cuMemAlloc, 8)), np.zeros(1, np.int64)
    _, first = add_kernel(graph, function, [address, 0, 1, 0])
    add_kernel(graph, function, [address, 0, 2, 0], [first] * is_chained)
    executable, results = call(cu.cuGraphInstantiate, graph, 0), set()
    call(cu.cuMemsetD8Async, address, 0, 8, stream)
    for _ in range(30):
        call(cu.cuGraphLaunch, executable, stream)
        call(cu.cuMemcpyDtoHAsync, result, address, 8, stream)
        call(cu.cuStreamSynchronize, stream)
        results.add(int(result[0]))
    assert results == expected


def test_only_tests_that_ask_for_the_emulated_gpu_find_it():
    assert has_real_gpu() or not has_gpu()


def test_cudas_runtime_gets_no_function_from_the_stand_in(emulator):
    function = ctypes.c_void_p(1)
    assert ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(b"cuInit", ctypes.byref(function), 2000, None, None)
    assert not function
