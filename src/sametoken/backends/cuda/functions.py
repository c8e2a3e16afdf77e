"""Kernels, which the driver compiles from PTX for the GPU at hand."""

import re
import threading
from typing import Any

from ...errors import ResourceError
from .driver import Context, call, cu, error_for

_DEFAULT_SHARED_BYTES = 48 * 1024  # static and dynamic together, unless a kernel opts in to more
_LOG_BYTES = 8192

_lock = threading.Lock()
_modules: dict[tuple[int, str], Any] = {}  # by context and PTX
_functions: dict[tuple[int, str, str], "Function"] = {}  # and by name


class Function:
    """A kernel that is loaded on one GPU. Its methods need that GPU's context to be current."""

    def __init__(self, handle: Any, name: str, num_parameters: int) -> None:
        self.handle, self.name, self.num_parameters = handle, name, num_parameters
        self.static_shared_bytes = self._attribute("SHARED_SIZE_BYTES")
        self.max_threads = self._attribute("MAX_THREADS_PER_BLOCK")  # its registers may lower this
        self._has_opted_in = False

    def __repr__(self) -> str:
        return f"Function({self.name})"

    def allow_shared(self, dynamic_bytes: int, max_shared_bytes: int) -> None:
        """Opts in to all that the GPU has, so that no graph lowers the limit that another relies on."""
        needed = self.static_shared_bytes + dynamic_bytes
        if needed > max_shared_bytes:
            raise ResourceError(
                f"the kernel {self.name} needs {needed} bytes of shared memory, and the GPU has {max_shared_bytes}."
                " Use device='cpu' for this model"
            )
        if needed > _DEFAULT_SHARED_BYTES and not self._has_opted_in:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, self.handle, attribute, max_shared_bytes - self.static_shared_bytes)
            self._has_opted_in = True

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(call(cu.cuFuncGetAttribute, attribute, self.handle))


def load_function(context: Context, ptx: str, name: str) -> Function:
    key = (int(context.handle), ptx)
    with context, _lock:
        if (*key, name) not in _functions:
            num_parameters = _count_parameters(ptx, name)
            if key not in _modules:
                _modules[key] = _compile(ptx)
            handle = call(cu.cuModuleGetFunction, _modules[key], name.encode())
            _functions[*key, name] = Function(handle, name, num_parameters)
        return _functions[*key, name]


def _compile(ptx: str) -> Any:
    log = bytearray(_LOG_BYTES)
    options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, module = cu.cuModuleLoadDataEx(ptx.encode() + b"\0", len(options), options, [log, len(log)])
    if status:
        raise error_for(status, "cuModuleLoadDataEx", log.partition(b"\0")[0].decode(errors="replace").strip())
    return module


def _count_parameters(ptx: str, name: str) -> int:
    """The driver reads as many as the kernel declares, however few it is given."""
    entry = re.search(rf"\.entry\s+{re.escape(name)}(?![\w$])\s*(\([^)]*\))?", ptx)
    if entry is None:
        raise ValueError(f"the PTX has no kernel named {name}")
    return (entry[1] or "").count(".param")
