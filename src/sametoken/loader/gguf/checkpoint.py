"""A GGUF file in the place of a checkpoint's folder."""

import logging
from pathlib import Path
from typing import Any

from ...utils.machine import format_bytes
from ...utils.weight_types import GGUF_TYPES
from ..checkpoint import Checkpoint
from ..config import Config
from ..tensors import Tensors
from . import architectures, vocabulary
from .container import GgufFile
from .sampling import sampling_settings

_log = logging.getLogger("sametoken")


class GgufCheckpoint(Checkpoint):
    default_kv_dtype = "float16"
    takes_updates = False  # its model may expect tensors as the converter left them
    adds_bos_to_chats = True  # llama.cpp does, so some exporters take it out of the template

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.location, self._file = name, path, GgufFile(path)
        self.weight_files = self._file.files
        self.config, self._tensors = architectures.convert(self._file)
        stored = {tensor.type_name for tensor in self._file.tensors.values()} & GGUF_TYPES.keys()
        self.quantized_types = sorted(stored | {kind for kind, _ in self._file.widened.values()})

    def read_json(self, name: str) -> Config:
        read = {"tokenizer_config.json": vocabulary.settings, "generation_config.json": _generation_config}
        return Config(read[name](self._file.metadata) if name in read else {}, self._file.metadata.source)

    def tokenizer_definition(self) -> str:
        return vocabulary.definition(self._file.metadata)

    def open_tensors(self) -> Tensors:
        if widened := self._file.widened:
            kinds, sizes = zip(*widened.values(), strict=True)
            _log.warning(
                "sametoken: %s has %d tensors of %s, for which there is no integer kernel. As floats they take up to"
                " %s of memory in place of %s",
                self.name,
                len(widened),
                ", ".join(sorted(set(kinds))),
                format_bytes(sum(self._file.tensors[name].num_bytes for name in widened)),
                format_bytes(sum(sizes)),
            )
        return self._tensors


def _generation_config(metadata: Config) -> dict[str, Any]:
    return vocabulary.generation_config(metadata) | sampling_settings(metadata)
