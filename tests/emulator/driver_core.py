"""The stand-in's devices, contexts, streams and events, and the controls that tests have over it."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import sys
import threading
import traceback
from collections import Counter

from cuda.bindings.driver import CUdevice_attribute, CUresult

from .driver_objects import DriverError, Event, Gpu, Recording, Stream, Work, require

_POLLS_TO_FINISH = 3
_NON_BLOCKING, _DISABLE_TIMING = 1, 2


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []


class Core:
    """Methods named as in cuda.h take its arguments, and raise `DriverError`."""

    def __init__(self):
        self.gpus, self.version, self.max_ptx_version = [Gpu()], 13000, (9, 0)
        self.is_visible = True  # otherwise no GPU is found, though those that are in use keep working
        self.init_error = None  # such as "STUB_LIBRARY"
        # "uploads", "downloads" and "device_copies" with their "upload_bytes" and so on, inside graphs too;
        # "graph_launches", "waits", "allocations", "pinned_allocations", "events", "graphs" and "modules"
        self.counts = Counter()
        self.launches = Counter()  # by the kernel's name
        self.objects = {}  # by handle
        self._handles = itertools.count(0x1000, 0x10)  # none is used twice
        self._lock, self._thread, self._process = threading.RLock(), _Thread(), None

    @contextlib.contextmanager
    def machine(self, *gpus, **settings):
        """Within it, new devices are on these GPUs, or a fresh default one. `settings` replace attributes."""
        settings["gpus"] = list(gpus) or [Gpu()]
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield self.gpus[0]
        finally:
            vars(self).update(before)

    def lose_device(self, index=0):
        self.gpus[index].error = "UNKNOWN"

    def recover(self):
        """Finishes all work and clears sticky errors, as no real GPU can. Returns the messages of the faults."""
        faults = []
        with self._exclusive():
            for gpu in self.gpus:
                gpu.finish()
                faults += [gpu.fault] if gpu.fault else []
                gpu.error = gpu.fault = None
        return faults

    def reset_counts(self):
        self.counts.clear()
        self.launches.clear()

    def call(self, name, version, *arguments):
        """Every call comes through here. `version` is the one by which the bindings looked the function up."""
        try:
            if name != "cuDriverGetVersion":
                require(self._process in (None, os.getpid()), "the process was forked", "NOT_INITIALIZED")
                require(self._process or name == "cuInit", "cuInit has not succeeded", "NOT_INITIALIZED")
                require(version <= self.version, f"it needs a driver for CUDA {version}", "NOT_SUPPORTED")
            with self._exclusive():
                getattr(self, name)(*arguments)
        except DriverError as error:
            if str(error):
                print(f"emulated GPU: {name} gives {error.name}: {error}", file=sys.stderr)
            return error.status
        except BaseException:  # nothing can be raised through the C interface
            traceback.print_exc()
            return int(CUresult.CUDA_ERROR_UNKNOWN)
        return 0

    @contextlib.contextmanager
    def _exclusive(self):
        """The garbage collector waits, since its finalisers would call the driver from inside the driver."""
        with self._lock:
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_enabled:
                    gc.enable()

    def _register(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def _current(self):
        require(self._thread.contexts, "this thread has no current context", "INVALID_CONTEXT")
        gpu = self._thread.contexts[-1]
        gpu.check()
        return gpu

    def _get(self, handle, kind):
        gpu, thing = self._current(), self.objects.get(handle)
        require(isinstance(thing, kind), f"{handle:#x} is not a live {kind.__name__}", "INVALID_HANDLE")
        require(thing.gpu is gpu, f"the {kind.__name__} belongs to another context", "INVALID_HANDLE")
        return thing

    def _destroy(self, kind, handle):
        self._get(handle, kind)
        del self.objects[handle]

    def _device(self, index):
        require(self.is_visible and 0 <= index < len(self.gpus), f"there is no GPU {index}", "INVALID_DEVICE")
        return self.gpus[index]

    def _enqueue(self, stream, work):
        self.counts.update(work.counts)
        if work.kernel:
            self.launches[work.kernel] += 1
        stream.add(work)

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuInit(self, flags):
        require(flags == 0, "the flags must be 0")
        require(not self.init_error, "", self.init_error)
        require(self.is_visible, "", "NO_DEVICE")
        self._process = os.getpid()

    def cuDeviceGetCount(self, count):
        count[0] = len(self.gpus) * self.is_visible

    def cuDeviceGet(self, device, index):
        self._device(index)
        device[0] = index

    def cuDeviceGetName(self, address, length, device):
        name = self._device(device).name.encode()[: length - 1] + b"\0"
        ctypes.memmove(address, name, len(name))

    def cuDeviceGetAttribute(self, value, attribute, device):
        gpu, name = self._device(device), CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        values = {
            "COMPUTE_CAPABILITY_MAJOR": gpu.capability[0],
            "COMPUTE_CAPABILITY_MINOR": gpu.capability[1],
            "MULTIPROCESSOR_COUNT": gpu.num_multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.max_shared_bytes,
        }
        require(name in values, f"the stand-in lacks {name}", "NOT_SUPPORTED")
        value[0] = values[name]

    def cuDevicePrimaryCtxRetain(self, context, device):
        gpu = self._device(device)
        gpu.check()
        context[0] = gpu.context = gpu.context or self._register(gpu)

    def cuCtxPushCurrent(self, context):
        require(isinstance(self.objects.get(context), Gpu), f"{context:#x} is not a context", "INVALID_CONTEXT")
        self._thread.contexts.append(self.objects[context])

    def cuCtxPopCurrent(self, context):
        require(self._thread.contexts, "this thread has no current context", "INVALID_CONTEXT")
        context[0] = self._thread.contexts.pop().context

    def cuCtxGetCurrent(self, context):
        context[0] = self._thread.contexts[-1].context if self._thread.contexts else 0

    def cuCtxSynchronize(self):
        gpu = self._current()
        self.counts["waits"] += 1
        gpu.finish()
        gpu.check()

    def cuStreamCreate(self, stream, flags):
        require(flags == _NON_BLOCKING, "the stand-in has only non-blocking streams", "NOT_SUPPORTED")
        stream[0] = self._register(Stream(self._current()))

    def cuStreamSynchronize(self, handle):
        stream = self._get(handle, Stream)
        self.counts["waits"] += 1
        stream.run()
        stream.gpu.check()

    def cuEventCreate(self, event, flags):
        event[0] = self._register(Event(self._current(), has_timing=not flags & _DISABLE_TIMING))
        self.counts["events"] += 1

    def cuEventRecord(self, handle, stream_handle):
        event, stream = self._get(handle, Event), self._get(stream_handle, Stream)
        event.recording = Recording(stream)
        stream.add(Work(event.recording.reach))

    def cuEventQuery(self, handle):
        recording = self._get(handle, Event).recording
        if recording and recording.seconds is None:
            recording.num_polls += 1
            require(recording.num_polls >= _POLLS_TO_FINISH, "", "NOT_READY")
            recording.wait()

    def cuEventSynchronize(self, handle):
        recording = self._get(handle, Event).recording
        self.counts["waits"] += 1
        if recording:
            recording.wait()

    def cuEventElapsedTime(self, milliseconds, *handles):
        start, end = events = [self._get(handle, Event) for handle in handles]
        require(all(event.recording and event.has_timing for event in events), "no time was taken", "INVALID_HANDLE")
        require(all(event.recording.seconds is not None for event in events), "", "NOT_READY")
        milliseconds[0] = 1000 * (end.recording.seconds - start.recording.seconds)

    cuStreamDestroy = functools.partialmethod(_destroy, Stream)  # its work still runs
    cuEventDestroy = functools.partialmethod(_destroy, Event)
