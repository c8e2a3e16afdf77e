"""Notices when a live torch model would compute something else than its config and its weights say."""

import copy
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ..errors import ModelError

_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.")
_CASTING_WRAPPERS = ("accelerate.utils.operations", "torch.amp.", "torch._dynamo.")
_TRL_FORWARDS = ("_fused_forward", "wrapped_forward")  # they differ from what they wrap only when asked for a loss
_RANDOM_RATE = re.compile("dropout|pdrop|layerdrop|jitter")
# Attributes that no forward pass computes with, or that follow from the weights' shapes.
_BOOKKEEPING = {"training", "gradient_checkpointing", "name_or_path", "loss_type", "padding_idx", "inplace"}
_BOOKKEEPING |= {"vocab_size", "num_embeddings", "in_features", "out_features"}
_BOOKKEEPING |= {"max_seq_len_cached", "original_max_seq_len", "rope_deltas"}
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")  # of PEFT's layers
_PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype)


@dataclass
class Blueprint:
    """What a model with this config is like when nobody has touched it. Names are paths from the model."""

    types: dict[str, type]  # of each module and parameter
    attributes: dict[str, dict[str, Any]]  # of each module
    buffers: dict[str, Any]  # those that are computed from the config
    checksums: dict[str, bytes] = field(default_factory=dict)  # of the live buffers that were found to equal them

    @classmethod
    def of(cls, model: Any) -> "Blueprint":
        own = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
        if type(model).forward is not own.forward:  # type: ignore[attr-defined]
            raise ModelError(f"{type(model).__name__} overrides forward, which is not supported")
        with torch.device("meta"):
            skeleton = own(copy.deepcopy(model.config))
        modules = dict(skeleton.named_modules(remove_duplicate=False))
        parts = modules | dict(skeleton.named_parameters(remove_duplicate=False))
        types = {name: type(part) for name, part in parts.items()} | {"": type(model)}
        return cls(types, {path: _settings(each) for path, each in modules.items()}, _computed_buffers(skeleton))

    def check_attributes(self, path: str, module: Any) -> None:
        found = vars(module)
        for name, expected in self.attributes[path].items():
            if (value := _comparable(found.get(name, ...))) != expected:
                where = f"{path}.{name}".lstrip(".")
                raise ModelError(f"{where} is {value!r}, and the config gives {expected!r}. An edit is not supported")

    def check_buffer(self, name: str, tensor: Any, checksum: Callable[[str, Any], bytes]) -> None:
        """It may have been rounded, since `model.to(dtype)` does that to the rotary frequencies."""
        if name not in self.buffers or self.checksums.get(name) == (digest := checksum(name, tensor)):
            return
        live, exact = tensor.detach().cpu().float(), self.buffers[name]
        casts = itertools.product((torch.float32, torch.bfloat16, torch.half), repeat=2)
        roundings = (exact.to(first).to(second).to(tensor.dtype).float() for first, second in casts)
        if live.shape != exact.shape or not any(torch.allclose(live, each, rtol=1e-6, atol=0) for each in roundings):
            raise ModelError(f"the buffer {name} is not what the config gives. An edit is not supported")
        self.checksums[name] = digest


def _settings(module: Any) -> dict[str, Any]:
    names = (name for name in vars(module) if name[0] != "_" and name not in _BOOKKEEPING)
    values = {name: _comparable(vars(module)[name]) for name in names if name not in _rates(module)}
    return {name: value for name, value in values.items() if value is not ...}


def _comparable(value: Any) -> Any:
    """A plain value, or for a function its name. It is `...` for anything else."""
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if isinstance(value, functools.partial):
        return _comparable([value.func, value.args, sorted(value.keywords.items())])
    if inspect.isroutine(value):
        return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    return ...


def _computed_buffers(skeleton: Any) -> dict[str, Any]:
    """As `from_pretrained` does, let the model fill those that no checkpoint holds. Its weights have no memory."""
    buffers = {}
    for path, module in skeleton.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name in module._non_persistent_buffers_set:  # noqa: SLF001 (torch has no public list)
                setattr(module, name, filled := torch.zeros_like(buffer, device="cpu"))
                buffers[f"{path}.{name}".lstrip(".")] = filled
    with torch.random.fork_rng(devices=[]):
        skeleton.initialize_weights()
    return {name: skeleton.get_buffer(name) for name in buffers}


def _rates(module: Any) -> dict[str, float]:
    """Of dropout and other noise that it adds in training mode."""
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):  # noqa: SLF001 (the base of torch's dropouts)
        return {"p": module.p}
    return {
        name: rate for name, rate in vars(module).items() if type(rate) in (int, float) and _RANDOM_RATE.search(name)
    }


def active_dropout(model: Any) -> str | None:
    """The name of a rate that makes the model's forward pass random as it stands."""
    training = ((path, module) for path, module in model.named_modules() if module.training)
    return next((f"{path}.{name}" for path, module in training for name, rate in _rates(module).items() if rate), None)


def rough_state(model: Any) -> Any:
    """For a model that the engine cannot read. It changes with its hooks, adapters and optimiser steps."""
    trained = [(id(each), each._version) for each in model.parameters() if not each.is_inference()]  # noqa: SLF001
    hooks = [sum(not is_recording_hook(hook) for hook in forward_hooks(each)) for each in model.modules()]
    adapters = [[getattr(each, name, None) for name in _ADAPTER_SWITCHES] for each in model.modules()]
    return trained, hooks, _comparable(adapters)


def attention_implementation(model: Any) -> Any:
    return model.config._attn_implementation  # noqa: SLF001 (transformers has a setter, and no getter)


def check_code(model: Any, kinds: set[type]) -> None:
    """The classes of its modules, the functions beside them and its attention must be the libraries' own."""
    for kind in (kind for kind in kinds if kind.__module__.startswith(_LIBRARIES)):
        methods = vars(kind) if kind.__module__.startswith("transformers.") else {}
        for name, method in {**methods, "forward": getattr(kind, "forward", None)}.items():
            if name[:2] != "__" and _is_foreign(method):
                raise ModelError(f"{kind.__name__}.{name} was replaced, which is not supported")
    for home in {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")}:
        for name in _functions_defined_in(home):
            if _is_foreign(getattr(sys.modules[home], name, None)):
                raise ModelError(f"{home}.{name} was replaced, which is not supported")
    if _is_foreign(model.prepare_inputs_for_generation):
        raise ModelError("prepare_inputs_for_generation was replaced, which is not supported")
    name = attention_implementation(model)
    if _is_foreign(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name)):
        raise ModelError(f"the attention function {name} is not one of transformers', which is not supported")


@functools.cache
def _functions_defined_in(home: str) -> list[str]:
    return re.findall(r"^def (\w+)", inspect.getsource(sys.modules[home]), re.MULTILINE)


def _is_foreign(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    if isinstance(function, functools.partial):
        return _is_foreign(function.func)
    return inspect.isfunction(function) and not _origin(function)[0].startswith((*_LIBRARIES, "contextlib"))


def forward_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]  # noqa: SLF001 (no public list)


def check_unhooked(path: str, module: Any) -> None:
    """transformers' own hooks only record outputs, and accelerate's wrappers only move or cast them."""
    everywhere, hooks = torch.nn.modules.module, forward_hooks(module)
    if not path:
        hooks += [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()]  # noqa: SLF001
    for hook in hooks:
        if not is_recording_hook(hook):
            name = getattr(hook, "__name__", type(hook).__name__)
            raise ModelError(
                f"the forward hook {name} on {path or 'the model'} would never run, so it is not supported"
            )
    if "forward" in vars(module) and not _only_wraps(module.forward, module):
        raise ModelError(f"the forward method of {path or 'the model'} was replaced, which is not supported")
    if path and not isinstance(module, transformers.PreTrainedModel):  # trainers replace a model's other methods
        kind: type = type(module)
        if replaced := sorted(_methods_of(kind) & vars(module).keys()):
            raise ModelError(f"the method {replaced[0]} of {path} was replaced, which is not supported")


def is_recording_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("transformers.")


@functools.cache
def _methods_of(kind: type) -> frozenset[str]:
    """Those besides `forward` that transformers gives it."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("transformers.models."))
    return frozenset(name for base in bases for name, each in vars(base).items() if callable(each)) - {"forward"}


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
