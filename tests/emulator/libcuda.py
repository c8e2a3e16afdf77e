"""Builds and loads a real libcuda.so.1, so that the real cuda-bindings calls the stand-in through the C interface."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path

from sametoken.utils.machine import cache_folder

SONAME = "libcuda.so.1"
Address = Handle = c_uint64


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", Handle), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("parameters", POINTER(c_void_p)), ("extra", c_void_p)),
    )


class CopySide(ctypes.Structure):
    _fields_ = (
        *(("origin", c_size_t * 4), ("memory_type", c_int), ("host", Address), ("device", Address)),
        *(("array", Handle), ("reserved", Address), ("pitch", c_size_t), ("height", c_size_t)),
    )


class CopyNode(ctypes.Structure):
    _fields_ = (("source", CopySide), ("target", CopySide), ("extent", c_size_t * 3))


_NODE = (POINTER(Handle), Handle, POINTER(Handle), c_size_t)
# As in cuda.h. Each is a method of `Driver`.
SIGNATURES = {
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (Address, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(Handle), c_int),
    "cuCtxPushCurrent": (Handle,),
    "cuCtxPopCurrent": (POINTER(Handle),),
    "cuCtxGetCurrent": (POINTER(Handle),),
    "cuCtxSynchronize": (),
    "cuMemGetInfo": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc": (POINTER(Address), c_size_t),
    "cuMemFree": (Address,),
    "cuMemHostAlloc": (POINTER(Address), c_size_t, c_uint),
    "cuMemFreeHost": (Address,),
    "cuMemsetD8Async": (Address, c_ubyte, c_size_t, Handle),
    "cuMemcpyHtoDAsync": (Address, Address, c_size_t, Handle),
    "cuMemcpyDtoHAsync": (Address, Address, c_size_t, Handle),
    "cuMemcpyDtoDAsync": (Address, Address, c_size_t, Handle),
    "cuStreamCreate": (POINTER(Handle), c_uint),
    "cuStreamSynchronize": (Handle,),
    "cuStreamDestroy": (Handle,),
    "cuEventCreate": (POINTER(Handle), c_uint),
    "cuEventRecord": (Handle, Handle),
    "cuEventQuery": (Handle,),
    "cuEventSynchronize": (Handle,),
    "cuEventElapsedTime": (POINTER(c_float), Handle, Handle),
    "cuEventDestroy": (Handle,),
    "cuModuleLoadDataEx": (POINTER(Handle), c_char_p, c_uint, POINTER(c_int), POINTER(c_uint64)),
    "cuModuleGetFunction": (POINTER(Handle), Handle, c_char_p),
    "cuFuncGetAttribute": (POINTER(c_int), c_int, Handle),
    "cuFuncSetAttribute": (Handle, c_int, c_int),
    "cuGraphCreate": (POINTER(Handle), c_uint),
    "cuGraphAddKernelNode": (*_NODE, POINTER(KernelNode)),
    "cuGraphAddMemcpyNode": (*_NODE, POINTER(CopyNode), Handle),
    "cuGraphInstantiateWithFlags": (POINTER(Handle), Handle, c_uint64),
    "cuGraphLaunch": (Handle, Handle),
    "cuGraphDestroy": (Handle,),
    "cuGraphExecDestroy": (Handle,),
}

_callbacks = []  # the bindings hold only their addresses


def load(driver):
    """The loader gives this library to whoever asks for libcuda.so.1 later, since that is its soname.

    Only cuda-bindings gets its functions. To CUDA's runtime, and so to torch, the machine still has no driver.
    """
    from cuda.bindings import driver as bindings

    try:
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        library = ctypes.CDLL(str(_build()))
    else:
        raise RuntimeError("NVIDIA's driver is already loaded. Call tests.emulator.install() earlier")

    @ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)
    def look_up(symbol, version):
        if (name := symbol.decode()) not in SIGNATURES:
            return None
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(functools.partial(driver.call, name, version)))
        return ctypes.cast(_callbacks[-1], c_void_p).value

    hook = c_void_p.in_dll(library, "sametoken_look_up")
    hook.value = ctypes.cast(look_up, c_void_p).value
    try:
        bindings.cuDriverGetVersion()  # the first call looks up every function
    finally:
        hook.value = None


def _build():
    source = Path(__file__).with_name("libcuda.c")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    path = cache_folder() / "emulator" / f"libcuda-{platform.machine()}-{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other processes may be building it too
            built = Path(folder, SONAME)
            subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{SONAME}", "-o", built, source], check=True)
            built.replace(path)
    return path
