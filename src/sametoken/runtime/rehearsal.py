"""Starts to compile a model's kernels before its weights are there, by lowering it with stand-ins for them.

The weights' types are guessed. A wrong guess costs only time, since the real lowering names its kernels again.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import ops
from ..backends.cache_spec import PAGE_SIZE
from ..backends.devices import guessing_kernels
from ..backends.interface import Backend, Capacity, KVCache, Weights
from ..config import EngineConfig
from ..loader.checkpoint import Checkpoint
from ..loader.config import Config
from ..loader.gguf import names
from ..loader.tensors import FLOAT_TYPES
from ..models.families import build_model
from ..models.model import Model
from ..utils.weight_types import BLOCK_TYPES, CODEBOOK_TYPES, GGUF_TYPES
from .loaded_models import backend_for, reference_for

_ROWS, _COLUMNS = 64, 256  # of a stand-in, for each expert: whole panels in both halves, and whole blocks of any type
_TYPICAL_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    **dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"), _COLUMNS),
}
_log = logging.getLogger("sametoken")


def rehearse(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> None:
    declared = str(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"))
    type_names = [name for name in checkpoint.quantized_types if name in BLOCK_TYPES]
    if model.modality == "audio":  # Whisper's float32 weights fit in float16, and log-mel features are made in float32
        type_names = ["bfloat16" if declared == "bfloat16" else "float16", "float32"]
    _rehearse(model, type_names or [declared if declared in FLOAT_TYPES else "bfloat16"], config)


def rehearse_gguf(file_names: Sequence[str], config: EngineConfig) -> None:
    """Until a GGUF file is here, only its name is known. Most models need the kernels of a Llama."""
    if not (name := next(filter(names.is_gguf, file_names), "").upper()):
        return
    type_names = [each for each in (*GGUF_TYPES, *CODEBOOK_TYPES) if each in name]
    if type_names and "Q8_0" not in type_names:
        type_names.append("Q6_K")  # llama.cpp keeps some tensors of smaller files in it
    kv_dtype = "float16" if config.kv_dtype == "auto" else config.kv_dtype
    model = build_model(Config(_TYPICAL_CONFIG, "a typical model"))
    _rehearse(model, type_names or ["bfloat16" if "BF16" in name else "float16"], replace(config, kv_dtype=kv_dtype))


def _rehearse(model: Model, type_names: Sequence[str], config: EngineConfig) -> None:
    """A GPU needs the CPU's kernels too: they pack its weights, and it is checked against them."""
    make_backend = reference_for if config.is_on_gpu else backend_for
    try:
        with contextlib.closing(make_backend(config)) as backend, guessing_kernels():
            weights, layout = _stand_ins(model, type_names, config.weight_bits, backend), model.cache_layout
            cache = KVCache.allocate(backend, layout, [1] * len(layout.groups), 1)
            backend.compile(model.graph.select("logits"), weights, cache, Capacity(1, 1, PAGE_SIZE))
            if model.text_encoder:
                backend.compile(model.cross_attention_graph, weights, cache, Capacity(1, 1, PAGE_SIZE))
            elif model.encoder:
                backend.compile_fixed(model.encoder.with_one_layer().graph, weights)
                backend.compile_fixed(model.cross_attention_graph, weights, cache)
    except Exception:  # if the model is at fault, loading it will say so
        _log.debug("sametoken: no kernels are compiled ahead", exc_info=True)


def _stand_ins(model: Model, type_names: Sequence[str], bits: int | None, backend: Backend) -> Weights:
    """Nothing runs on them, so a few small ones stand for weights of all shapes."""
    num_rows = _ROWS * max((op.num_experts for op in model.graph.ops if isinstance(op, ops.Experts)), default=1)

    @functools.cache
    def matrix(type_name: str, bits: int | None) -> Any:
        if block := BLOCK_TYPES.get(type_name):
            return backend.load_matrix([np.zeros((num_rows, _COLUMNS // block.num_weights), block.dtype)])
        thirds = np.full((num_rows, _COLUMNS), 1 / 3, FLOAT_TYPES[type_name])  # which no narrower type holds
        return backend.load_matrix([thirds], None, bits)

    vector, kinds = backend.load_vector(np.zeros(_COLUMNS, np.float32)), itertools.cycle(type_names)
    return {each: vector if each.is_vector else matrix(next(kinds), each.bits_for(bits)) for each in model.weights()}
