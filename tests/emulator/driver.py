"""The stand-in for NVIDIA's driver: its memory, kernels and graphs.

Wherever the driver's documentation leaves a choice, it takes the one that is hardest on its caller. Copies read and
write the host's memory as late as they may, and freeing memory does not wait for the work that uses it.
"""

import ctypes
import functools
import importlib
import math
import mmap
import random
import re

import numpy as np
from cuda.bindings.driver import CUfunction_attribute, CUjit_option, CUmemorytype

from .driver_core import Core
from .driver_objects import (
    DEFAULT_SHARED_BYTES,
    DriverError,
    Executable,
    Function,
    Graph,
    Module,
    Stream,
    Work,
    require,
)

_GARBAGE = 0xCD
_MIN_RELEASED_BYTES = 1 << 20
_MAX_GRID, _MAX_BLOCK, _MAX_PITCH = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 2**31 - 1
_SECONDS_PER_CALL, _SECONDS_PER_BYTE, _SECONDS_PER_THREAD = 2e-6, 1e-10, 1e-9
_COPY_COUNTS = {  # by whether the source and the target are on the host
    (True, False): ("uploads", "upload_bytes"),
    (False, True): ("downloads", "download_bytes"),
    (False, False): ("device_copies", "device_copy_bytes"),
}


class Driver(Core):
    def __init__(self):
        super().__init__()
        self.pinned = {}  # the bytes at each address
        self.max_pinned_bytes = 2**32
        self._random = random.Random(0)

    @functools.cached_property
    def _ptx(self):
        """Most processes that install the stand-in never use it."""
        return importlib.import_module("tests.emulator.ptx")

    @functools.cached_property
    def memory(self):
        """All GPUs share one address space, as real ones do."""
        return self._ptx.Memory()

    def cuMemGetInfo(self, free, total):
        gpu = self._current()
        free[0], total[0] = gpu.total_bytes - gpu.used_bytes, gpu.total_bytes

    def cuMemAlloc(self, address, num_bytes):
        gpu = self._current()
        require(num_bytes, "the size is 0")
        require(gpu.used_bytes + num_bytes <= gpu.total_bytes, "", "OUT_OF_MEMORY")
        address[0] = self.memory.allocate(num_bytes)
        gpu.allocations[address[0]] = num_bytes
        self.counts["allocations"] += 1

    def cuMemFree(self, address):
        require(self._current().allocations.pop(address, None), f"{address:#x} is not an allocation of this context")
        self.memory.free(address)

    def cuMemHostAlloc(self, address, num_bytes, flags):
        self._current()
        require(num_bytes, "the size is 0")
        require(sum(map(len, self.pinned.values())) + num_bytes <= self.max_pinned_bytes, "", "OUT_OF_MEMORY")
        block = np.full(num_bytes, _GARBAGE, np.uint8)
        address[0] = block.ctypes.data
        self.pinned[address[0]] = block
        self.counts["pinned_allocations"] += 1

    def cuMemFreeHost(self, address):
        self._current()
        require(address in self.pinned, f"{address:#x} is not a pinned allocation")
        self.pinned.pop(address).fill(_GARBAGE)

    def cuMemsetD8Async(self, address, value, num_bytes, stream):
        stream, view = self._get(stream, Stream), self._device_bytes(address, num_bytes)
        self._enqueue(stream, Work(lambda: _fill(view(), value), _SECONDS_PER_CALL))

    def _copy_async(self, from_host, to_host, target, source, num_bytes, stream):
        self._enqueue(self._get(stream, Stream), self._copy(source, from_host, target, to_host, num_bytes))

    cuMemcpyHtoDAsync = functools.partialmethod(_copy_async, True, False)
    cuMemcpyDtoHAsync = functools.partialmethod(_copy_async, False, True)
    cuMemcpyDtoDAsync = functools.partialmethod(_copy_async, False, False)

    def _copy(self, source, from_host, target, to_host, num_bytes):
        read = (self._host_bytes if from_host else self._device_bytes)(source, num_bytes)
        write = (self._host_bytes if to_host else self._device_bytes)(target, num_bytes)
        require(from_host or to_host or abs(source - target) >= num_bytes, "the source and the target overlap")
        counts = dict(zip(_COPY_COUNTS[from_host, to_host], (1, num_bytes), strict=True))
        return Work(lambda: np.copyto(write(), read()), _SECONDS_PER_CALL + num_bytes * _SECONDS_PER_BYTE, counts)

    def _device_bytes(self, address, num_bytes):
        """Checks the range now, and returns a function that views it when the work runs."""
        view = functools.partial(self.memory.view, address, num_bytes)
        try:
            view()
        except self._ptx.Fault as fault:
            raise DriverError("INVALID_VALUE", str(fault)) from None
        return view

    def _host_bytes(self, address, num_bytes):
        """The same for the host's memory, whose bounds are known only if it is pinned."""
        for start, block in self.pinned.items():
            if 0 <= (offset := address - start) < len(block):
                require(offset + num_bytes <= len(block), f"{num_bytes} bytes pass the end of a pinned allocation")
                return functools.partial(self._view_pinned, block, offset, num_bytes)
        require(address, "the host's address is null")
        return lambda: np.frombuffer((ctypes.c_ubyte * num_bytes).from_address(address), np.uint8)

    def _view_pinned(self, block, offset, num_bytes):
        require(block.ctypes.data in self.pinned, "its pinned memory was freed before it ran")
        return block[offset : offset + num_bytes]

    def cuModuleLoadDataEx(self, module, image, num_options, options, values):
        gpu, text = self._current(), image.decode()
        try:
            kernels = self._compile(gpu, text)
        except DriverError as error:
            given = {CUjit_option(options[index]).name: values[index] for index in range(num_options)}
            if size := given.get("CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES", 0) & 0xFFFFFFFF:
                log = str(error).encode()[: size - 1] + b"\0"
                ctypes.memmove(given["CU_JIT_ERROR_LOG_BUFFER"], log, len(log))
            raise
        functions = {
            name: self._register(Function(gpu, name, kernel, DEFAULT_SHARED_BYTES - kernel.static_shared_bytes))
            for name, kernel in kernels.items()
        }
        module[0] = self._register(Module(gpu, functions))
        self.counts["modules"] += 1

    def _compile(self, gpu, text):
        version, target = re.search(r"\.version\s+(\d+)\.(\d+)", text), re.search(r"\.target\s+sm_(\d+)(\d)", text)
        require(version and target, "the PTX needs a .version and a .target", "INVALID_PTX")
        is_known = tuple(map(int, version.groups())) <= self.max_ptx_version
        require(is_known, f"{version[0]} is too new", "UNSUPPORTED_PTX_VERSION")
        require(tuple(map(int, target.groups())) <= gpu.capability, f"{target[0]} is too new", "INVALID_PTX")
        try:
            kernels = self._ptx.load(text)
        except self._ptx.PtxError as error:
            raise DriverError("INVALID_PTX", str(error)) from None
        for name, kernel in kernels.items():
            require(kernel.static_shared_bytes <= DEFAULT_SHARED_BYTES, f"{name} has too much .shared", "INVALID_PTX")
        return kernels

    def cuModuleGetFunction(self, function, module, name):
        functions = self._get(module, Module).functions
        require(name.decode() in functions, f"the module has no {name}", "NOT_FOUND")
        function[0] = functions[name.decode()]

    def cuFuncGetAttribute(self, value, attribute, handle):
        kernel, name = self._get(handle, Function).kernel, CUfunction_attribute(attribute).name
        values = {
            "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES": kernel.static_shared_bytes,
            "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK": kernel.max_threads,
        }
        require(name in values, f"the stand-in lacks {name}", "NOT_SUPPORTED")
        value[0] = values[name]

    def cuFuncSetAttribute(self, handle, attribute, value):
        function, name = self._get(handle, Function), CUfunction_attribute(attribute).name
        require(name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"), f"the stand-in lacks {name}", "NOT_SUPPORTED")
        most = function.gpu.max_shared_bytes - function.kernel.static_shared_bytes
        require(0 <= value <= most, f"{function.name} can have at most {most} bytes of dynamic shared memory")
        function.max_dynamic_bytes = value

    def cuGraphCreate(self, graph, flags):
        require(flags == 0, "the flags must be 0")
        graph[0] = self._register(Graph(self._current()))

    def cuGraphAddKernelNode(self, node, graph, dependencies, count, pointer):
        given = pointer[0]
        function, grid, block = self._get(given.function, Function), tuple(given.grid), tuple(given.block)
        kernel, name = function.kernel, function.name
        fits = all(0 < length <= most for length, most in zip(grid + block, _MAX_GRID + _MAX_BLOCK, strict=True))
        require(fits and math.prod(block) <= kernel.max_threads, f"{name} has {grid} x {block}")
        most = function.max_dynamic_bytes
        require(given.shared_bytes <= most, f"{name} may have {most} bytes of shared memory, not {given.shared_bytes}")
        require(not given.extra and (given.parameters or not kernel.parameter_sizes), f"{name} has no parameters")
        values = [ctypes.string_at(given.parameters[at], size) for at, size in enumerate(kernel.parameter_sizes)]
        try:
            launch = kernel.prepare(grid, block, given.shared_bytes, values)
        except (self._ptx.PtxError, self._ptx.Fault, ValueError) as error:
            raise DriverError("INVALID_VALUE", f"{name}: {error}") from None
        seconds = _SECONDS_PER_CALL + math.prod(grid + block) * _SECONDS_PER_THREAD
        work = Work(lambda: self._ptx.run([launch], self.memory, self._random.getrandbits(31)), seconds, kernel=name)
        node[0] = self._add_node(graph, dependencies[:count] if count else [], work)

    def cuGraphAddMemcpyNode(self, node, graph, dependencies, count, pointer, context):
        require(context == self._current().context, "the context is not the current one")
        given, sides = pointer[0], []
        num_bytes = given.extent[0]
        require(num_bytes and given.extent[1:] == [1, 1], "the stand-in copies exactly one row")
        for side in (given.source, given.target):
            is_host = side.memory_type == CUmemorytype.CU_MEMORYTYPE_HOST
            require(is_host or side.memory_type == CUmemorytype.CU_MEMORYTYPE_DEVICE, "the memory's type is unknown")
            require(not any(side.origin) and not side.reserved, "the origin and the reserved field must be 0")
            require(num_bytes <= (side.pitch or num_bytes) <= _MAX_PITCH, f"the pitch is {side.pitch}")
            sides += [side.host if is_host else side.device, is_host]
        node[0] = self._add_node(graph, dependencies[:count] if count else [], self._copy(*sides, num_bytes))

    def _add_node(self, graph, dependencies, work):
        nodes, earlier, handle = self._get(graph, Graph).nodes, set(dependencies), next(self._handles)
        require(len(earlier) == len(dependencies) and earlier <= nodes.keys(), "a dependency is repeated or foreign")
        nodes[handle] = (work, earlier)
        return handle

    def cuGraphInstantiateWithFlags(self, executable, handle, flags):
        require(flags == 0, "the stand-in knows no flags", "NOT_SUPPORTED")
        graph = self._get(handle, Graph)
        executable[0] = self._register(Executable(graph.gpu, dict(graph.nodes)))
        self.counts["graphs"] += 1

    def cuGraphLaunch(self, handle, stream):
        executable, stream = self._get(handle, Executable), self._get(stream, Stream)
        self.counts["graph_launches"] += 1
        for work in executable.in_any_order(self._random):
            self._enqueue(stream, work)

    cuGraphDestroy = functools.partialmethod(Core._destroy, Graph)
    cuGraphExecDestroy = functools.partialmethod(Core._destroy, Executable)  # a launch that is queued still runs


def _fill(array, value):
    """Large runs of zeros go back to the system, so that a KV cache takes only the memory that is written."""
    start = -array.ctypes.data % mmap.PAGESIZE
    length = (len(array) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if value == 0 and length >= _MIN_RELEASED_BYTES:
        pages = ctypes.c_void_p(array.ctypes.data + start)
        if ctypes.CDLL(None).madvise(pages, ctypes.c_size_t(length), mmap.MADV_DONTNEED) == 0:
            array[:start] = array[start + length :] = 0
            return
    array.fill(value)
