"""CUDA graphs. They are built node by node, since other threads and the garbage collector could spoil a capture."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

from .commands import Command, Copy, Launch, copy_addresses
from .driver import call, cu
from .memory import DeviceArray
from .streams import Stream

_MAX_COPY_BYTES = 1 << 30  # a node copies one row, and a row's pitch must be under 2 GiB


class Graph:
    """Commands that run one after another, for the cost of one call. It keeps the arrays of its copies alive."""

    def __init__(self, stream: Stream, commands: Iterable[Command], max_shared_bytes: int) -> None:
        commands = list(commands)
        self._stream, self._copies = stream, [command for command in commands if isinstance(command, Copy)]
        self._handle = None
        with stream.context:
            chain = _Chain(call(cu.cuGraphCreate, 0), stream.context.handle)
            try:
                for command in commands:
                    if isinstance(command, Copy):
                        chain.add_copy(command)
                    else:
                        chain.add_launch(command, max_shared_bytes)
                if chain.last:
                    self._handle = call(cu.cuGraphInstantiate, chain.graph, 0)
                    stream.context.release_with(self, cu.cuGraphExecDestroy, self._handle)  # a launch still finishes
            finally:
                cu.cuGraphDestroy(chain.graph)

    def launch(self) -> None:
        """Does not wait."""
        with self._stream.context:
            if self._handle is not None:
                call(cu.cuGraphLaunch, self._handle, self._stream.handle)


class _Chain:
    """Adds nodes to a graph, each of which depends on the one before. The driver copies their parameters at once."""

    def __init__(self, graph: Any, context: Any) -> None:
        self.graph, self._context = graph, context
        self.last: list[Any] = []

    def add_launch(self, launch: Launch, max_shared_bytes: int) -> None:
        function, count = launch.function, len(launch.words)
        if count != function.num_parameters:
            raise ValueError(f"the kernel {function.name} takes {function.num_parameters} parameters, not {count}")
        if math.prod(launch.block) > function.max_threads:
            raise ValueError(f"the kernel {function.name} allows {function.max_threads} threads, not {launch.block}")
        if 0 in launch.grid:
            return
        function.allow_shared(launch.shared_bytes, max_shared_bytes)
        words = (ctypes.c_int64 * count)(*launch.words)
        first = ctypes.addressof(words)
        pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = function.handle, launch.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
        node.kernelParams = ctypes.addressof(pointers) if count else 0
        self.last = [call(cu.cuGraphAddKernelNode, self.graph, self.last, len(self.last), node)]

    def add_copy(self, copy: Copy) -> None:
        source, target = copy_addresses(copy.source, copy.target)
        host, device = cu.CUmemorytype.CU_MEMORYTYPE_HOST, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        for offset in range(0, copy.source.nbytes, _MAX_COPY_BYTES):
            node = cu.CUDA_MEMCPY3D()
            if isinstance(copy.source, DeviceArray):
                node.srcMemoryType, node.srcDevice = device, source + offset
            else:
                node.srcMemoryType, node.srcHost = host, source + offset
            if isinstance(copy.target, DeviceArray):
                node.dstMemoryType, node.dstDevice = device, target + offset
            else:
                node.dstMemoryType, node.dstHost = host, target + offset
            node.WidthInBytes = node.srcPitch = node.dstPitch = min(copy.source.nbytes - offset, _MAX_COPY_BYTES)
            node.Height = node.Depth = node.srcHeight = node.dstHeight = 1
            self.last = [call(cu.cuGraphAddMemcpyNode, self.graph, self.last, len(self.last), node, self._context)]
