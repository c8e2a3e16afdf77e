"""Reads the weights that a live torch model would compute with, and refuses one that would compute anything else."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from ..errors import ModelError
from ..loader.tensors import StoredTensor, in_memory
from ..models.model import Model
from .edits import Blueprint, active_dropout, check_code, check_unhooked

_FOLDED_BYTES = 1 << 26  # at a time
_ODD_NUMBERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x5851F42D4C957F2D)


@dataclass(frozen=True)
class LiveTensor:
    checksum: bytes
    stored: StoredTensor


def live_tensors(model: Any, blueprint: Blueprint, ours: Model, vectors: set[str]) -> dict[str, LiveTensor]:
    """Those that `ours` reads. Checksums are of the contents: fused optimisers and `p.data` leave no other trace."""
    checksums: dict[int, bytes] = {}

    def checksum(name: str, tensor: Any) -> bytes:
        if id(tensor) not in checksums:
            digest = xxhash.xxh3_128(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            digest.update((data if data.is_cpu else fold(data)).cpu().numpy())
            checksums[id(tensor)] = digest.digest()
        return checksums[id(tensor)]

    if rate := active_dropout(model):
        raise ModelError(f"the model is in training mode, so {rate.lstrip('.')} applies dropout. Call model.eval()")
    check_code(model, set(blueprint.types.values()))
    tensors, unseen = {}, dict(blueprint.types)
    for path, module, wrapper in _walk("", model):
        found = type(module)
        if found is not unseen.pop(path, None):
            raise ModelError(f"the module {path} was added or replaced: a {found.__name__} there is not supported")
        blueprint.check_attributes(path, module)
        for name, tensor in module.named_parameters(prefix=path, recurse=False):
            if unseen.pop(name, None) is None:
                raise ModelError(f"the parameter {name} was added, which is not supported")
            if ours.own_name(name) is None:
                continue
            stored = in_memory(name, tensor)  # it refuses one that has no plain values to read
            live = LiveTensor(checksum(name, tensor), stored)
            is_adapted = wrapper is not None and name.endswith(".weight")
            tensors[name] = _with_lora(name, live, tensor, wrapper, checksum) if is_adapted else live
        for name, tensor in module.named_buffers(prefix=path, recurse=False):
            if ours.own_name(name) in vectors:
                tensors[name] = LiveTensor(checksum(name, tensor), in_memory(name, tensor))
            elif not (name.endswith(".inv_freq") and hasattr(module, "long_inv_freq")):  # LongRoPE rewrites it
                blueprint.check_buffer(name, tensor, checksum)
    if unseen:
        raise ModelError(f"{next(iter(unseen))} was removed, which is not supported")
    return tensors


def fold(data: Any) -> Any:
    """A few words that depend on every byte and its place, computed where the bytes are: copying them out is slow."""
    sums = []
    for part in data.split(_FOLDED_BYTES):
        words = torch.nn.functional.pad(part, (0, -len(part) % 8)).view(torch.int64)  # a copy, so it is aligned
        words.add_(torch.arange(len(words), device=words.device), alpha=_ODD_NUMBERS[0])
        for odd in _ODD_NUMBERS[1:]:
            words.bitwise_xor_(words >> 32 & 0xFFFFFFFF).mul_(odd)
        sums.append(words.bitwise_xor_(words >> 32 & 0xFFFFFFFF).sum())
    return torch.stack(sums)


def _walk(path: str, module: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each module under the name it had before PEFT wrapped it, and its LoRA wrapper if it has one."""
    check_unhooked(path, module)
    wrapper = None
    if type(module).__name__ == "ModulesToSaveWrapper":
        active = [] if module.disable_adapters else [a for a in module.active_adapters if a in module.modules_to_save]
        yield from _walk(path, module.modules_to_save[active[0]] if active else module.original_module)
        return
    if type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ in ("Linear", "Embedding"):
        for name, part in module.named_modules(prefix=path):
            check_unhooked(name, part)
        wrapper, module = module, module.base_layer
    yield path, module, wrapper
    for name, child in module._modules.items():  # noqa: SLF001 (`named_children` skips a repeated child)
        if child is not None:
            yield from _walk(f"{path}.{name}".lstrip("."), child)


def _with_lora(
    name: str, base: LiveTensor, weight: Any, lora: Any, checksum: Callable[[str, Any], bytes]
) -> LiveTensor:
    """The base weight plus each adapter that PEFT would apply and has not merged already."""
    if lora.disable_adapters:
        signs = dict.fromkeys(lora.merged_adapters, -1)
    else:
        signs = {} if lora.merged else dict.fromkeys(lora.active_adapters, 1)
    terms = []
    for adapter, sign in signs.items():
        if adapter not in lora.scaling:
            continue
        if adapter in lora.lora_variant or lora.lora_bias.get(adapter):
            kind = type(lora.lora_variant[adapter]).__name__ if adapter in lora.lora_variant else "lora_bias"
            raise ModelError(f"the adapter {adapter} uses {kind}, which is not supported. Merge it first")
        if adapter in lora.lora_A:
            down, up, transposed = lora.lora_A[adapter].weight, lora.lora_B[adapter].weight, lora.fan_in_fan_out
        else:
            down, up, transposed = lora.lora_embedding_A[adapter], lora.lora_embedding_B[adapter], True
        terms.append((down, up, sign * lora.scaling[adapter], transposed))
    if not terms:
        return base

    def merge() -> Any:
        """In float64 and rounded once, so that the update survives and torch's summation order does not show."""
        total = weight.detach().cpu().double()
        for down, up, scale, transposed in terms:
            delta = up.detach().cpu().double() @ down.detach().cpu().double() * scale
            total = total + (delta.T if transposed else delta)
        return total.float().numpy()

    parts = [checksum(name, down) + checksum(name, up) + repr(scale).encode() for down, up, scale, _ in terms]
    return LiveTensor(b"".join([base.checksum, *parts]), StoredTensor(base.stored.shape, "float32", merge))
