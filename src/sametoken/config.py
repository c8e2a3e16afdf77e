"""The options of an engine. `LLM`, `AsyncLLM`, `Transcriber` and the command line all take them from here."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PlainValidator

from .errors import ArgumentError
from .utils.checks import describe
from .utils.fields import validate_fields

Location: TypeAlias = str | os.PathLike[str]

_MAX_THREADS = 1024
_QUANTIZED_BITS = {"int8": 8, "int4": 4}


def _checked_model(model: Any) -> Any:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ArgumentError(f"a model is a hub id or a folder, not {describe(model)}")
    return model


def _checked_drafts(draft: Any) -> tuple[Location, ...]:
    drafts = () if draft is None else draft if isinstance(draft, list | tuple) else [draft]
    if not all(isinstance(each, str | os.PathLike) for each in drafts):
        raise ArgumentError(f"draft must be None, a name, a folder or a list of these, not {describe(draft)}")
    return tuple(map(_checked_model, drafts))


def _checked_template(template: Any) -> Any:
    if not isinstance(template, str | os.PathLike):
        raise ArgumentError(f"chat_template must be a string or a path, not {describe(template)}")
    return template


def _checked_disk_cache(where: Any) -> Any:
    is_path = isinstance(where, str | os.PathLike) and isinstance(path := os.fspath(where), str) and "\0" not in path
    if where is not None and not isinstance(where, bool) and not (is_path and os.fspath(where)):
        raise ArgumentError(f"disk_cache must be True, False or a folder, not {describe(where)}")
    return where or False


def _checked_device(device: Any) -> str:
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", device):
        raise ArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {describe(device)}")
    return device


@dataclass(frozen=True)
class EngineConfig:
    model: Annotated[
        Location,
        PlainValidator(_checked_model),
        Field(
            description="A Hugging Face hub id, a folder or a GGUF file. 'owner/repo:Q4_K_M' is a file on the hub, and"
            " 'ollama:NAME' is a model that Ollama has pulled."
        ),
    ]
    _: KW_ONLY
    draft: Annotated[
        Location | Sequence[Location] | None,
        PlainValidator(_checked_drafts),
        Field(
            description="What proposes draft tokens: 'lookup' (copies from the sequence and earlier outputs), 'self' (a"
            " 4-bit copy of the model), 'mtp' (the checkpoint's multi-token-prediction layer), a smaller model with the"
            " same tokenizer, several of these, or none. 'auto' is lookup, and 'mtp' where the checkpoint has one."
        ),
    ] = "auto"
    draft_tokens: Annotated[
        int | None,
        Field(
            ge=0,
            description="Always draft up to this many tokens for a sequence in a step. By default the engine chooses"
            " the drafter and the number, down to none, from what it measures.",
        ),
    ] = None
    max_num_seqs: Annotated[int, Field(ge=1, description="The most sequences in a batch: 64, or 16 for speech.")] = 64
    max_num_batched_tokens: Annotated[
        int, Field(ge=1, description="The most tokens that a step computes. Longer prompts are read in chunks.")
    ] = 512
    max_model_len: Annotated[
        int | None, Field(ge=2, description="A limit on prompt and output together, if lower than the model's.")
    ] = None
    cache_tokens: Annotated[
        int | None,
        Field(
            ge=1,
            le=2**50,
            description="How many tokens each layer's KV cache holds. By default the cache may take half of the free"
            " memory: as it needs it, or at once on a GPU.",
        ),
    ] = None
    prefix_cache: Annotated[bool, Field(description="Reuse the work on requests that start alike.")] = True
    disk_cache: Annotated[
        bool | Location,
        PlainValidator(_checked_disk_cache),
        Field(
            description="Keep packed weights and the KV cache of prompts on disk, for a quick start: in the user's"
            " cache folder, or in the folder that is given."
        ),
    ] = False
    disk_cache_gb: Annotated[
        float,
        Field(gt=0, le=1e9, description="The disk cache's size. What was used least recently is evicted."),
    ] = 32.0
    threads: Annotated[
        int | None,
        Field(
            ge=1,
            le=_MAX_THREADS,
            description="By default, one for each performance core of one NUMA node. With a GPU, they only pack the"
            " weights.",
        ),
    ] = None
    quantize: Annotated[
        Literal["int8", "int4"] | None,
        Field(description="'int8' or 'int4' rounds the weights on load. The guarantee holds within each setting."),
    ] = None
    kv_dtype: Annotated[
        Literal["auto", "float32", "float16", "int8"],
        Field(
            description="'float16' halves the KV cache, and 'int8' nearly halves it again. Like quantising, they change"
            " the outputs. 'auto' is 'float16' for GGUF files, and 'float32' for other models."
        ),
    ] = "auto"
    device: Annotated[
        str,
        PlainValidator(_checked_device),
        Field(
            description="'cpu', or 'cuda' or 'cuda:N' for an NVIDIA GPU, which needs the `cuda` extra. The outputs are"
            " the same on each."
        ),
    ] = "cpu"
    revision: Annotated[str | None, Field(description="A branch, tag or commit of the model on the hub.")] = None
    tokenizer_mode: Annotated[
        Literal["auto", "verbatim", "transformers"],
        Field(
            description="'auto' splits text as the model was trained: as its tokenizer.json says, with that file's"
            " known faults repaired. 'verbatim' repairs nothing. 'transformers' splits text as transformers 5 does,"
            " which differs for a few models."
        ),
    ] = "auto"
    allow_special_tokens: Annotated[
        bool,
        Field(description="Let messages spell the model's control tokens. By default, what they hold stays text."),
    ] = False
    chat_template: Annotated[
        Location | None,
        PlainValidator(_checked_template),
        Field(description="A chat template in place of the model's: a file, Jinja source, or the name of one it has."),
    ] = None
    verbatim_chat: Annotated[
        bool,
        Field(
            description="Give the chat template text parts, tools and schemas as they are, as transformers does. By"
            " default they are prepared so that the model sees all that they say."
        ),
    ] = False
    generation_config: Annotated[
        bool,
        Field(description="Take the sampling parameters that a request leaves unset from the checkpoint."),
    ] = True
    embedded_adapter: Annotated[
        bool, Field(description="Apply a LoRA adapter that is saved beside the model's weights, unless they hold it.")
    ] = True
    base_model: Annotated[
        Location | None,
        PlainValidator(_checked_model),
        Field(description="For a LoRA adapter: the hub id or folder of its base, in place of the one that it names."),
    ] = None
    base_revision: Annotated[str | None, Field(description="A branch, tag or commit of that base on the hub.")] = None

    def __post_init__(self) -> None:
        validate_fields(self, EngineConfig)
        if self.disk_cache_gb != EngineConfig.disk_cache_gb and not self.disk_cache:
            raise ArgumentError("disk_cache_gb is the size of the disk cache, which is off. Set disk_cache too")

    @property
    def drafts(self) -> tuple[Location, ...]:
        return _checked_drafts(self.draft)

    @property
    def weight_bits(self) -> int | None:
        return _QUANTIZED_BITS.get(self.quantize or "")

    @property
    def is_on_gpu(self) -> bool:
        return self.device != "cpu"
