"""A tiny gpt-oss whose experts are stored as the published ones are: 4-bit floats, with an exponent for each 32."""

import zlib

import numpy as np
import torch

from tests.support.checkpoints import edit_json, edit_tensors, write_checkpoint

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def write_mxfp4(folder, *, dequantized=False, seed=0, **overrides):
    """`dequantized` stores the same values as floats."""

    def edit(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            num_experts, num_inputs, num_outputs = tensors.pop(name).shape
            random = np.random.RandomState([seed, zlib.crc32(name.encode())])
            scales = random.randint(120, 125, (num_experts, num_outputs, num_inputs // 32)).astype(np.uint8)
            blocks = random.randint(0, 256, (*scales.shape, 16)).astype(np.uint8)
            if dequantized:
                tensors[name] = torch.from_numpy(_dequantize(blocks, scales)).mT.contiguous().bfloat16()
            else:
                tensors |= {f"{name}_blocks": torch.from_numpy(blocks), f"{name}_scales": torch.from_numpy(scales)}

    edit_tensors(write_checkpoint(folder, "gpt-oss", seed=seed, **overrides), edit)
    if not dequantized:
        edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def _dequantize(blocks, scales):
    """[expert, output, input]. A byte's low nibble comes first."""
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
    values = np.ldexp(np.concatenate([_E2M1, -_E2M1])[codes], scales[..., None].astype(np.int32) - 127)
    return values.reshape(*scales.shape[:2], -1)
