"""Compiles, with no GPU, what models of real sizes would launch. Prints what it compiled, as JSON."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from sametoken.backends.cache_spec import pages_for
from sametoken.backends.cuda import device, weights
from sametoken.backends.cuda.backend import CudaBackend
from sametoken.backends.floats import BFLOAT16, FLOAT16, FLOAT32
from sametoken.backends.interface import Capacity, KVCache, Span
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings
from sametoken.loader.config import Config
from sametoken.models.families import build_model
from sametoken.speech.log_mel import LogMel
from tests.support.gpu import HostDevice


def sizes(model_type, width, heads, kv_heads, mlp_width, vocab_size, **more):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp_width,
        "vocab_size": vocab_size,
        "num_hidden_layers": 1,
        "max_position_embeddings": 4096,
        **more,
    }


_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 6), ("ffn_dim", 1536)]
}
MODELS = [
    (sizes("llama", 2048, 16, 4, 8192, 128256), BFLOAT16, ["float32", "float16"]),
    (sizes("gemma3_text", 640, 4, 1, 2048, 300, head_dim=256, sliding_window=512), BFLOAT16, ["float32"]),
    ({"model_type": "whisper", "d_model": 384, "vocab_size": 51865, **_WHISPER}, FLOAT16, ["float32"]),
]


class BlankDevice(HostDevice):
    empty = device.Device.empty  # untouched memory is free

    def fetch(self, tensor):
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))


def launch_all(model, dtype, backend, capacity, num_pages):
    def blank(weight):
        kind = FLOAT32 if weight.is_vector else dtype
        return weights.Weight(torch.empty(weight.shape, dtype=weights.TORCH_TYPES[kind]), kind)

    loaded, layout = {weight: blank(weight) for weight in model.weights()}, model.cache_layout
    cache, encoder_pages = KVCache.allocate(backend, layout, [num_pages]), range(pages_for(layout.encoder_length))
    run = backend.compile(model.graph.select("logits"), loaded, cache, capacity)
    result = run([Span([0], [0], 0, [[0]], 1, encoder_pages)])
    result.sample([SamplingMetadata(0, SamplingSettings(), bias={1: 1})] * capacity.num_sequences)
    if model.encoder:
        frames = LogMel(3000, 80).compile(backend)(np.zeros(1, np.float32))
        encoded = backend.compile_fixed(model.encoder.graph, loaded)(frames)["hidden_states"]
        backend.compile_fixed(model.cross_attention_graph, loaded, cache)(encoded, encoder_pages)


def main(capability):
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *arguments, **named):
        kernel = run(self, *arguments, **named | {"warmup": True})
        compiled[kernel.hash] = kernel

    counts = []
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(device, "find_gpu", BlankDevice):
        for num_rows, num_sequences, num_pages, length in [(512, 64, 256, 4096), (1, 1, 99, 1), (37, 3, 101, 333)]:
            for config, dtype, kv_dtypes in MODELS:
                model = build_model(Config(config, "a model"))
                capacity = Capacity(num_rows, num_sequences, length)
                for kv_dtype in kv_dtypes:
                    launch_all(model, dtype, CudaBackend("cuda", kv_dtype), capacity, num_pages)
            counts.append(len(compiled))
    kernels = [
        {
            "name": each.name,
            "shared": each.metadata.shared,
            "code": len(each.asm["cubin"]),
            "mma": "mma." in each.asm["ptx"] or "wgmma" in each.asm["ptx"],
        }
        for each in compiled.values()
    ]
    print(json.dumps({"counts": counts, "kernels": kernels}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
