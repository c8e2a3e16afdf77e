"""Compiles LLVM IR for the host, links it into this process, and keeps what was built on disk."""

import functools
import hashlib
import os
import pickle
import shutil
import tempfile
import threading
import time
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from sametoken.utils.machine import cache_folder

_SECONDS_KEPT = 7 * 24 * 3600

_lock = threading.Lock()
_addresses = {}


@functools.cache
def _host():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target_machine(level):
    triple, cpu, features = _host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small", jit=True)


@functools.cache
def _engine():
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(0))


@functools.cache
def _environment():
    sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((sources, _host(), llvmlite.__version__)).encode()).hexdigest()


def key_of(text):
    return hashlib.sha256((_environment() + text).encode()).hexdigest()[:32]


def _path(key):
    return cache_folder() / "ptx-emulator" / _environment()[:16] / key


def is_cached(key):
    return _path(key).exists()


def _make_folder(folder):
    """Also removes what other versions of the emulator have left and not added to for a while."""
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.parent.iterdir():
        if other.stat().st_mtime < time.time() - _SECONDS_KEPT:
            shutil.rmtree(other, ignore_errors=True)


def cached(key, build):
    """Returns what `build` returns, from the disk if it has been built before."""
    path = _path(key)
    try:
        return pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        built = build()
    try:
        if not path.parent.exists():
            _make_folder(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(built, file)
        os.replace(file.name, path)
    except OSError:
        pass  # It will be built again next time.
    return built


def compile_object(text, level):
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = _host()[0]
    module.verify()
    return _target_machine(level).emit_object(module)


def link(object_code, symbol):
    """Returns the address of a function, which stays valid as long as the process runs."""
    with _lock:
        if symbol not in _addresses:
            _engine().add_object_file(llvm.ObjectFileRef.from_data(object_code))
            _engine().finalize_object()
            _addresses[symbol] = _engine().get_function_address(symbol)
        return _addresses[symbol]
