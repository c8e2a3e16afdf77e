"""Reads the weights that a live torch model would compute with, and refuses one that would compute anything else."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from ..errors import ModelError
from ..loader.tensors import StoredTensor, in_memory
from ..models.model import Model

_LIBRARIES = ("torch.", "transformers.", "peft.")
_CASTING_WRAPPERS = ("accelerate.utils.operations", "torch.amp.", "torch._dynamo.")
_TRL_FORWARDS = ("_fused_forward", "wrapped_forward")  # they differ from what they wrap only when asked for a loss
_FOLDED_BYTES = 1 << 26  # at a time
_ODD_NUMBERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x5851F42D4C957F2D)


@dataclass(frozen=True)
class LiveTensor:
    checksum: bytes
    stored: StoredTensor


def expected_types(model: Any) -> dict[str, type]:
    """The class of each module and parameter in an untouched model with this config."""
    own = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    if type(model).forward is not own.forward:  # type: ignore[attr-defined]
        raise ModelError(f"{type(model).__name__} overrides forward, which is not supported")
    with torch.device("meta"):
        skeleton = own(copy.deepcopy(model.config))
    parts = (*skeleton.named_modules(remove_duplicate=False), *skeleton.named_parameters(remove_duplicate=False))
    return {name: type(part) for name, part in parts} | {"": type(model)}


def live_tensors(model: Any, types: dict[str, type], ours: Model) -> dict[str, LiveTensor]:
    """Those that `ours` reads. Checksums are of the contents: fused optimisers and `p.data` leave no other trace."""
    checksums: dict[int, bytes] = {}
    vectors = {name for weight in ours.weights() if weight.is_vector for name in weight.part_names}

    def checksum(name: str, tensor: Any) -> bytes:
        if id(tensor) not in checksums:
            described = in_memory(name, tensor)
            digest = xxhash.xxh3_128(f"{described.shape} {described.type_name}".encode())
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            digest.update((data if data.is_cpu else fold(data)).cpu().numpy())
            checksums[id(tensor)] = digest.digest()
        return checksums[id(tensor)]

    tensors, unseen = {}, dict(types)
    for path, module, wrapper in _walk("", model):
        found = type(module)
        if found is not unseen.pop(path, None):
            raise ModelError(f"the module {path} was added or replaced: a {found.__name__} there is not supported")
        for name, tensor in module.named_parameters(prefix=path, recurse=False):
            if unseen.pop(name, None) is None:
                raise ModelError(f"the parameter {name} was added, which is not supported")
            if ours.own_name(name) is None:
                continue
            live = LiveTensor(checksum(name, tensor), in_memory(name, tensor))
            is_adapted = wrapper is not None and name.endswith(".weight")
            tensors[name] = _with_lora(name, live, tensor, wrapper, checksum) if is_adapted else live
        for name, tensor in module.named_buffers(prefix=path, recurse=False):
            if ours.own_name(name) in vectors:
                tensors[name] = LiveTensor(checksum(name, tensor), in_memory(name, tensor))
    if unseen:
        raise ModelError(f"{next(iter(unseen))} was removed, which is not supported")
    return tensors


def attention_implementation(model: Any) -> Any:
    return model.config._attn_implementation  # noqa: SLF001 (transformers has a setter, and no getter)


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
    _check_unhooked(path, module)
    wrapper = None
    if type(module).__name__ == "ModulesToSaveWrapper":
        active = [] if module.disable_adapters else [a for a in module.active_adapters if a in module.modules_to_save]
        yield from _walk(path, module.modules_to_save[active[0]] if active else module.original_module)
        return
    if type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ in ("Linear", "Embedding"):
        wrapper, module = module, module.base_layer
        _check_unhooked(path, module)
    yield path, module, wrapper
    for name, child in module.named_modules(remove_duplicate=False):  # `named_children` skips a repeated child
        if name and "." not in name:
            yield from _walk(f"{path}.{name}".lstrip("."), child)


def _check_unhooked(path: str, module: Any) -> None:
    """transformers' own hooks only record outputs, and accelerate's wrappers only move or cast them."""
    everywhere = torch.nn.modules.module
    tables = [module._forward_pre_hooks, module._forward_hooks]  # noqa: SLF001 (torch has no public list)
    if not path:
        tables += [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]  # noqa: SLF001
    for hook in (hook for table in tables for hook in table.values()):
        if not (getattr(hook, "__module__", None) or "").startswith("transformers."):
            name = getattr(hook, "__name__", type(hook).__name__)
            raise ModelError(
                f"the forward hook {name} on {path or 'the model'} would never run, so it is not supported"
            )
    home = getattr(type(module).forward, "__module__", None) or ""
    if type(module).__module__.startswith(_LIBRARIES) and not home.startswith(_LIBRARIES):
        raise ModelError(f"{type(module).__name__}.forward was replaced, which is not supported")
    if "forward" in vars(module) and not _only_wraps(module.forward, module):
        raise ModelError(f"the forward method of {path or 'the model'} was replaced, which is not supported")


def _only_wraps(forward: Any, module: Any) -> bool:
    """Whether it is the class's own forward, inside wrappers that are known to leave generation as it is.

    A wrapper is known by where its code is from, because `functools.wraps` copies its name from what it wraps.
    """
    if inspect.ismethod(forward) and forward.__self__ is not module:
        return False
    function = getattr(forward, "__func__", forward)
    if function is type(module).forward:
        return True
    if isinstance(function, functools.partial):  # accelerate's hooks
        is_hook = _origin(function.func)[0] == "accelerate.hooks"
        is_known = is_hook and type(vars(module).get("_hf_hook")).__name__ == "AlignDevicesHook"
        return is_known and _only_wraps(vars(module).get("_old_forward"), module)
    home, name = _origin(function)
    if home.startswith("trl.") and name in _TRL_FORWARDS:
        return _only_wraps(inspect.getclosurevars(function).nonlocals.get("original_forward"), module)
    return home.startswith(_CASTING_WRAPPERS) and _only_wraps(getattr(function, "__wrapped__", None), module)


def _origin(function: Any) -> tuple[str, str]:
    if inspect.isfunction(function):
        return function.__globals__.get("__name__", ""), function.__code__.co_name
    return type(function).__module__, type(function).__name__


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
