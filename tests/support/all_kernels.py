"""Finds the kernels of `sametoken.kernels`, in every variant that the engine can ask for."""

import gc
import importlib
import inspect
import itertools
import pkgutil
import typing

import numpy as np

from sametoken import kernels as package
from sametoken.config import EngineConfig
from sametoken.kernels.codebook_readers import codebook_decoder
from sametoken.kernels.cpu.walk import Method
from sametoken.kernels.cuda.product import Product
from sametoken.kernels.float_readers import FLOAT_READERS, MXFP4_READER, WIDENINGS, Widening
from sametoken.kernels.gguf_layouts import layout_of
from sametoken.kernels.grouped_layouts import GROUPED_LAYOUTS
from sametoken.kernels.language.compiler import BlockKernel, Kernel
from sametoken.kernels.language.pointers import Weights
from sametoken.kernels.layouts import BY_BITS, Layout, decoder_of
from sametoken.kernels.readers import Decoder, PairReader
from sametoken.utils.floats import BFLOAT16, FLOAT16, FLOAT32
from sametoken.utils.weight_types import CODEBOOK_TYPES, GGUF_TYPES, CodebookType, GgufType

_LAYOUTS = [*BY_BITS.values(), *map(layout_of, GGUF_TYPES.values()), *GROUPED_LAYOUTS.values()]
_FLOATS = [BFLOAT16, FLOAT16, FLOAT32]
_FACTORY_ARGUMENTS = {
    CodebookType: CODEBOOK_TYPES.values(),
    Decoder: [*map(decoder_of, _LAYOUTS), *map(codebook_decoder, CODEBOOK_TYPES.values())],
    GgufType: GGUF_TYPES.values(),
    Layout: _LAYOUTS,
    PairReader: [*FLOAT_READERS.values(), MXFP4_READER, *(each.reader for each in WIDENINGS.values())],
    Widening: WIDENINGS.values(),
    bool: (False, True),
    np.dtype[typing.Any]: _FLOATS,
}
_FACTORY_RESULTS = (Kernel, BlockKernel, Method, tuple[Method, ...], tuple[Product, ...])
_KV_DTYPES = typing.get_args(typing.get_type_hints(EngineConfig)["kv_dtype"])
_CACHE_DTYPES = [np.dtype(name) for name in _KV_DTYPES if name != "auto"]


def cpu_kernels():
    """Each variant's name, with its kernel and the type of its `Weights`."""
    return _find_kernels(without="cuda")


def gpu_kernels():
    """The same for a GPU."""
    return _find_kernels(without="cpu")


def _find_kernels(without):

    def is_wanted(module_name):
        return module_name.startswith(f"{package.__name__}.") and without not in module_name.split(".")

    for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if is_wanted(each.name):
            _run_factories(importlib.import_module(each.name))
    gc.unfreeze()  # conftest.py has frozen what was imported, which hides it from the next line
    kernels = [each for each in gc.get_objects() if type(each) in (Kernel, BlockKernel)]
    gc.freeze()
    kernels = [each for each in kernels if is_wanted(each._function.__module__)]
    variants = [(kernel, dtype) for kernel in kernels for dtype in _dtypes(kernel)]
    by_name = {kernel.name(dtype): (kernel, dtype) for kernel, dtype in variants}
    files = {name.casefold() for name in by_name}  # macOS and Windows ignore a file name's case
    assert len(files) == len(variants), "two kernels have one name, so they would share a file in the code cache"
    del by_name["embed_int8"]  # its factory takes any type, but `embed_quantized` reads the weights of this one
    return dict(sorted(by_name.items()))


def _run_factories(module):
    """A private factory runs when its module is imported. A public one runs on demand, and keeps what it makes."""
    for name, function in inspect.getmembers(module, lambda member: inspect.isfunction(inspect.unwrap(member))):
        kinds = dict(function.__annotations__)
        if (
            not name.startswith("_")
            and kinds.pop("return", None) in _FACTORY_RESULTS
            and name not in ("method", "after_unpacking")
        ):
            assert set(kinds.values()) <= set(_FACTORY_ARGUMENTS), f"list the values that {name} takes in {__file__}"
            for arguments in itertools.product(*map(_FACTORY_ARGUMENTS.get, kinds.values())):
                function(*arguments)


def _dtypes(kernel):
    """`Weights` stands for the KV cache if the argument's name says so, and otherwise for a matrix."""
    names = [name for name, kind in kernel._function.__annotations__.items() if kind == Weights]
    if not names:
        return [None]
    return _CACHE_DTYPES if any("cache" in name for name in names) else _FLOATS
