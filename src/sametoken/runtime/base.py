"""What engines for text and for speech have in common."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any, Generic, Self, TypeVar

from ..backends.interface import NUMERICS_VERSION, Backend
from ..engine.client import CLOSED, ThreadedClient
from ..engine.core import EngineCore
from ..errors import ModelError, SametokenError
from ..loader.config import Config
from ..loader.tensors import Tensors
from ..migrations import manifests as old_manifests
from ..models import lora
from ..models.fingerprint import serialize
from ..text.processor import TextProcessor
from ..utils import machine
from .checkpoints import already_quantized
from .loaded_models import LoadedModels
from .manifest import Manifest

_log = logging.getLogger("sametoken")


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
        checkpoint = self.models.checkpoint

        def compute(core: EngineCore) -> Manifest:
            self._manifest = self._manifest or Manifest.of(self.config, checkpoint, self._parts(core.runner.backend))
            return self._manifest

        return self._manifest or self.client.call(compute)

    def compare(self, stored: Manifest) -> tuple[str, list[str]]:
        """How this engine differs from a manifest's, if it does, and the parts that can no longer be compared."""
        own, target = self.manifest, self.models.target
        if stored.sametoken_version != old_manifests.WRITER:
            is_edited = stored.parts == own.parts and stored.fingerprint != own.fingerprint
            return "the fingerprint alone" if is_edited else stored.differences(own.parts) + stored.causes(own), []
        weights = [target.weights[weight] for weight in target.own_weights]
        parts, unknown = self.client.call(
            lambda core: old_manifests.old_parts(stored.parts, own.parts, weights, core.runner.backend)
        )
        is_same_commit = own.commit and (stored.model, stored.commit) == (own.model, own.commit)
        return stored.differences(parts), [] if is_same_commit else unknown

    def check(self, stored: Manifest) -> None:
        """Raises ModelError unless this is the manifest's model."""
        differences, unknown = self.compare(stored)
        if differences:
            raise ModelError(f"{self.config.model} is not the manifest's model. It differs in: {differences}")
        if unknown:
            message = "sametoken: the manifest is from sametoken %s, whose digest of the %s can no longer be checked"
            _log.warning(message, stored.sametoken_version, " and ".join(unknown))

    def variant(self, **changes: Any) -> Self:
        """Another engine on the same weights, with empty caches and other options or `drafts`."""
        models = self.models.varied(**changes)
        return type(self)(models, self.text.in_mode(models.config.tokenizer_mode))

    def on_cpu(self) -> Self:
        """Another engine, without drafts, on a copy of the weights in the host's memory."""
        target = self.client.call(lambda core: self.models.target.downloaded(core.runner.backend))
        return type(self)(replace(self.models.varied(drafts=(), device="cpu"), target=target), self.text)

    def update_weights(self, given: Tensors, adapter_config: Config | None = None) -> None:
        """Requests under way finish on the old weights first."""
        models, checkpoint = self.models, self.models.checkpoint
        assert checkpoint
        if not checkpoint.takes_updates:
            raise ModelError(f"{models.target.name} is a GGUF file. To update weights, load the original checkpoint")
        if checkpoint.quantized_types:
            raise ModelError(f"{already_quantized(checkpoint)}. To update weights, load the 16-bit checkpoint")
        adapter_config = adapter_config or checkpoint.adapter_config
        target = models.target
        tensors = lora.merged(target.model, given, adapter_config, checkpoint.open_tensors, bool(target.bits))

        def update(core: EngineCore) -> None:
            checked = [models.target.prepare_update(tensors)]
            checked += [each.prepare_update(tensors, is_draft=True) for each in models.own_drafts]
            self._manifest = None  # first, since a file may turn out damaged when some weights are replaced already
            checkpoint.adapter_digest = None
            try:
                for replace_weights in checked:
                    replace_weights(core.runner.backend)
            finally:
                core.weights_changed()

        self.client.call(update, when_idle=True)

    def close(self) -> None:
        self.client.close()
        self._models = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parts(self, backend: Backend) -> dict[str, Any]:
        """All that outputs depend on besides the request."""
        config, text, target = self.config, self.text, self.models.target
        return {
            "numerics": NUMERICS_VERSION,
            "backend": "cpu",  # whose bits every device gives
            "quantize": config.quantize,
            "kv_dtype": config.kv_dtype,
            "context_length": self.models.context_length,
            "allow_special_tokens": config.allow_special_tokens,
            "verbatim_chat": config.verbatim_chat,
            "end_tokens": sorted(text.eos_token_ids),
            "architecture": serialize(target.model),
            "weights": target.digest(backend, config.threads or machine.num_cores()),
            "tokenizer": text.tokenizer.digest,
            "chat_templates": (ascii(sorted(text.templates.sources.items())) + text.described_presets).encode(),
            "decoder_tokens": ascii(astuple(text.decoder_tokens) if self.inputs.reads_source else ()).encode(),
            "generation_config": ascii(sorted(self.inputs.defaults.settings.items())).encode(),
        }


EngineType = TypeVar("EngineType", bound=Engine)


class PublicModel(Generic[EngineType]):
    """The base of `LLM`, `AsyncLLM` and `Transcriber`, which keep their engine to themselves."""

    _engine: EngineType

    @property
    def fingerprint(self) -> str:
        """A digest of all that outputs depend on besides the request: equal fingerprints promise equal outputs.

        The first use reads every weight. With `quantize`, it reads them from the model's files.
        """
        return self._engine.fingerprint

    @property
    def manifest(self) -> dict[str, Any]:
        """As JSON: the model and its commit, any adapter's base, the settings that matter, and the fingerprint."""
        return self._engine.manifest.model_dump()

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any] | str, **options: Any) -> Self:
        """Load the model of a `manifest`, or of its JSON text, so that it gives the same outputs.

        `options` are the constructor's, such as `draft` and `device`, or `model` and `base_model` if files have moved.

        Raises:
            SametokenError: If the fingerprint is not the manifest's. It names the parts that differ.
        """
        wanted = Manifest.read(manifest)
        if cause := wanted.unrepeatable_cause:
            raise ModelError(f"the manifest's outputs cannot be repeated, because {cause}. Load {wanted.model} anew")
        made = cls(**wanted.options(options))
        try:
            made._engine.check(wanted)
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
