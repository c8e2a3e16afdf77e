"""What engines for text and for speech have in common."""

import hashlib
import weakref
from dataclasses import astuple
from typing import Any, Generic, Self, TypeVar

from ...backends.interface import NUMERICS_VERSION
from ...engine.client import CLOSED, ThreadedClient
from ...engine.core import EngineCore
from ...errors import ModelError, SametokenError
from ...loader.tensors import Tensors
from ...text.processor import TextProcessor
from .loaded_models import LoadedModels


class Engine:
    """A front end makes requests with `inputs`, and runs them with `client`."""

    def __init__(self, models: LoadedModels, text: TextProcessor) -> None:
        core = models.build_core()
        self.config, self.text = models.config, text
        self.inputs = models.input_processor(core, text)
        self.client = ThreadedClient(core)
        self._models: LoadedModels | None = models
        self._fingerprint: str | None = None
        weakref.finalize(self, self.client.stop)

    @property
    def models(self) -> LoadedModels:
        if self._models is None:
            raise SametokenError(CLOSED)
        return self._models

    @property
    def fingerprint(self) -> str:
        models = self.models

        def compute(core: EngineCore) -> str:  # on the core's thread, where the weights cannot change meanwhile
            if self._fingerprint is None:
                backend = core.runner.backend
                settings = (NUMERICS_VERSION, backend.name, self.config.quantize, self.config.kv_dtype)
                described = repr((settings, models.context_length)).encode()
                parts = (described, self._vocabulary_digest(), models.target.digest(backend))
                self._fingerprint = hashlib.sha256(b"".join(parts)).hexdigest()[:32]
            return self._fingerprint

        return self._fingerprint or self.client.call(compute)

    def variant(self, **changes: Any) -> Self:
        """Another engine on the same weights, with empty caches and other options or `drafts`."""
        models = self.models.varied(**changes)
        return type(self)(models, self.text.in_mode(models.config.tokenizer_mode))

    def update_weights(self, tensors: Tensors) -> None:
        """Requests under way finish on the old weights first."""
        if not (models := self.models).takes_updates:
            raise ModelError(f"{models.target.name} is a GGUF file. To update weights, load the original checkpoint")

        def update(core: EngineCore) -> None:
            checked = [models.target.prepare_update(tensors)]
            checked += [each.prepare_update(tensors, is_draft=True) for each in models.own_drafts]
            for replace in checked:
                replace(core.runner.backend)
            core.weights_changed()
            self._fingerprint = None

        self.client.call(update, when_idle=True)

    def close(self) -> None:
        self.client.close()
        self._models = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _vocabulary_digest(self) -> bytes:
        dictated = ascii(astuple(self.text.decoder_tokens)).encode() if self.inputs.reads_source else b""
        return self.text.digest() + dictated


EngineType = TypeVar("EngineType", bound=Engine)


class PublicModel(Generic[EngineType]):
    """The base of `LLM`, `AsyncLLM` and `Transcriber`, which keep their engine to themselves."""

    _engine: EngineType

    @property
    def fingerprint(self) -> str:
        """A digest of all that outputs depend on besides the request: equal fingerprints promise equal outputs.

        The first use reads every weight.
        """
        return self._engine.fingerprint

    def close(self) -> None:
        """Stop the threads and free the memory. Requests still under way end with an error."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
