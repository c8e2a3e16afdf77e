"""What engines for text and for speech have in common."""

import hashlib
import os
import weakref
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, Generic, Self, TypeVar

from ..backends.interface import NUMERICS_VERSION, Backend
from ..engine.client import CLOSED, ThreadedClient
from ..engine.core import EngineCore
from ..errors import ModelError, SametokenError
from ..loader.config import Config
from ..loader.tensors import Tensors
from ..models import lora
from ..text.processor import TextProcessor
from .loaded_models import LoadedModels
from .manifest import Manifest, settings_of


class Engine:
    """A front end makes requests with `inputs`, and runs them with `client`."""

    def __init__(self, models: LoadedModels, text: TextProcessor) -> None:
        core = models.build_core()
        self.config, self.text = models.config, text
        self.inputs = models.input_processor(core, text)
        self.client = ThreadedClient(core)
        self._models: LoadedModels | None = models
        self._manifest: Manifest | None = None
        weakref.finalize(self, self.client.stop)

    @property
    def models(self) -> LoadedModels:
        if self._models is None:
            raise SametokenError(CLOSED)
        return self._models

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def manifest(self) -> Manifest:
        """It is made on the core's thread, where the weights cannot change meanwhile."""
        models = self.models

        def compute(core: EngineCore) -> Manifest:
            self._manifest = self._manifest or self._describe(models, core.runner.backend)
            return self._manifest

        return self._manifest or self.client.call(compute)

    def variant(self, **changes: Any) -> Self:
        """Another engine on the same weights, with empty caches and other options or `drafts`."""
        models = self.models.varied(**changes)
        return type(self)(models, self.text.in_mode(models.config.tokenizer_mode))

    def update_weights(self, given: Tensors, adapter_config: Config | None = None) -> None:
        """Requests under way finish on the old weights first."""
        models, checkpoint = self.models, self.models.checkpoint
        assert checkpoint
        if not checkpoint.takes_updates:
            raise ModelError(f"{models.target.name} is a GGUF file. To update weights, load the original checkpoint")
        adapter_config = adapter_config or checkpoint.adapter_config
        target = models.target
        tensors = lora.merged(target.model, given, adapter_config, checkpoint.open_tensors, bool(target.bits))

        def update(core: EngineCore) -> None:
            checked = [models.target.prepare_update(tensors)]
            checked += [each.prepare_update(tensors, is_draft=True) for each in models.own_drafts]
            for replace in checked:
                replace(core.runner.backend)
            core.weights_changed()
            self._manifest = None

        self.client.call(update, when_idle=True)

    def close(self) -> None:
        self.client.close()
        self._models = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, models: LoadedModels, backend: Backend) -> Manifest:
        config, text, (architecture, weights) = self.config, self.text, models.target.description(backend)
        numeric = (NUMERICS_VERSION, backend.name, config.quantize, config.kv_dtype)
        model_digest = hashlib.sha256(architecture + weights).digest()
        whole = repr((numeric, models.context_length)).encode() + self._vocabulary_digest() + model_digest
        switches = {name: getattr(config, name) for name in ("allow_special_tokens", "verbatim_chat")}
        whole += "".join(name for name, is_on in switches.items() if is_on).encode()
        digested = {
            "architecture": architecture,
            "weights": weights,
            "tokenizer": text.tokenizer.digest,
            "chat_templates": ascii(sorted(text.templates.sources.items())).encode(),
            **self._other_parts(),
        }
        parts: dict[str, Any] = dict(zip(("numerics", "backend", "quantize", "kv_dtype"), numeric, strict=True))
        parts |= {"kv_dtype": str(config.kv_dtype), "context_length": models.context_length, **switches}
        parts |= {name: f"sha256:{hashlib.sha256(data).hexdigest()[:16]}" for name, data in digested.items()}
        return Manifest(
            model=os.fspath(config.model),
            commit=models.checkpoint.commit if models.checkpoint else None,
            settings=settings_of(config),
            fingerprint=hashlib.sha256(whole).hexdigest()[:32],
            parts=parts | {"end_tokens": sorted(text.eos_token_ids)},
        )

    def _other_parts(self) -> dict[str, bytes]:
        parts = {"decoder_tokens": astuple(self.text.decoder_tokens) if self.inputs.reads_source else ()}
        parts["generation_config"] = tuple(self.inputs.defaults.settings.items())
        return {name: ascii(values).encode() for name, values in parts.items() if values}

    def _vocabulary_digest(self) -> bytes:
        return self.text.digest() + b"".join(self._other_parts().values())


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

    @property
    def manifest(self) -> dict[str, Any]:
        """As JSON: the model, its commit, the settings that can change an output, and the fingerprint by part."""
        return self._engine.manifest.model_dump()

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any] | str, **options: Any) -> Self:
        """Load the model of a `manifest`, or of its JSON text, so that it gives the same outputs.

        `options` are the constructor's, such as `draft`, or `model` if the files are somewhere else.

        Raises:
            SametokenError: If the fingerprint is not the manifest's. It names the parts that differ.
        """
        wanted = Manifest.read(manifest)
        made = cls(**wanted.options(options))
        try:
            wanted.check(made._engine.manifest)
        except ModelError:
            made.close()
            raise
        return made

    def close(self) -> None:
        """Stop the threads and free the memory. Requests still under way end with an error."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
