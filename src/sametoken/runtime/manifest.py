"""A manifest says, in JSON, how to make an engine again and how to tell that it is the same."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import pydantic

from ..config import EngineConfig
from ..errors import ArgumentError, ModelError
from ..loader.adapter_base import CACHED_SNAPSHOT
from ..loader.checkpoint import Checkpoint
from ..loader.folder import ADAPTER_CONFIG
from ..migrations.manifests import old_gpu_cause, upgrade_manifest
from ..models.lora_config import merge_settings
from ..utils.checks import describe
from ..version import __version__

VERSION = 2
SETTINGS = (
    "quantize",
    "kv_dtype",
    "max_model_len",
    "tokenizer_mode",
    "allow_special_tokens",
    "chat_template",
    "verbatim_chat",
    "generation_config",
    "embedded_adapter",
)
"""The options that can change an output. The device is not among them."""
_DIGEST = "sha256:"


class Adapter(pydantic.BaseModel, strict=True):
    """Where a model's merged weights come from. They are in the fingerprint, so this is not."""

    base_model: str | None  # None if the adapter lies beside its base's weights
    base_commit: str | None
    digest: str | None  # of the file that holds its tensors. None after `load_weights`
    settings: dict[str, Any]  # those of adapter_config.json that the merge follows

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Adapter | None":
        if not checkpoint.adapter_config:
            return None
        name, commit = (checkpoint.base.name, checkpoint.base.commit) if checkpoint.base else (None, None)
        settings = merge_settings(checkpoint.adapter_config)
        return cls(base_model=name, base_commit=commit, digest=checkpoint.adapter_digest, settings=settings)

    @property
    def base(self) -> str:
        name = self.base_model or "the weights beside the adapter"
        return f"{name} at {self.base_commit}" if self.base_commit else name

    def base_options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A folder that this machine lacks is left out, so that the adapter's own config may name the base."""
        if not self.base_model or str(overrides.get("base_model", self.base_model)) != self.base_model:
            return {}
        if _is_local(self.base_model) or CACHED_SNAPSHOT.fullmatch(self.base_model):
            return {"base_model": self.base_model}
        return {"base_model": self.base_model, "base_revision": self.base_commit} if self.base_commit else {}

    def causes(self, now: "Adapter") -> list[str]:
        """Why the two give other weights. If the adapters are the same, that leaves the base."""
        if not self.digest or not now.digest:
            return []
        causes = [f"the adapter's tensors differ (were {self.digest}, are {now.digest})"] * (self.digest != now.digest)
        for name in {**self.settings, **now.settings}:
            if (old := self.settings.get(name)) != (new := now.settings.get(name)):
                causes.append(f"the adapter's {name} differs (was {old}, is {new})")
        has_other_commit = self.base_commit and now.base_commit and self.base_commit != now.base_commit
        if has_other_commit or not causes:
            how = (
                f"the files of {now.base} have changed" if self.base == now.base else f"was {self.base}, is {now.base}"
            )
            causes.append(f"the base differs ({how})")
        return causes


class Manifest(pydantic.BaseModel, strict=True):
    version: int = VERSION
    sametoken_version: str = __version__  # the release that wrote it
    model: str
    commit: str | None
    adapter: Adapter | None = None
    settings: dict[str, Any]
    fingerprint: str
    parts: dict[str, Any]

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint | None, parts: Mapping[str, Any]) -> "Manifest":
        """The fingerprint is the digest of the parts. A part that is given as bytes is written as their digest."""
        parts = {name: _DIGEST + _digest(each) if isinstance(each, bytes) else each for name, each in parts.items()}
        settings = {name: getattr(config, name) for name in SETTINGS}
        fingerprint = _digest(json.dumps(parts, sort_keys=True).encode())
        return cls(
            model=os.fspath(config.model),
            commit=checkpoint.commit if checkpoint else None,
            adapter=Adapter.of(checkpoint) if checkpoint else None,
            settings=settings,
            fingerprint=fingerprint,
            parts=parts,
        )

    @classmethod
    def read(cls, given: Any) -> "Manifest":
        """From a dict, or its JSON text."""
        try:
            values = json.loads(given) if isinstance(given, str | bytes) else given
            values = upgrade_manifest(dict(values)) if isinstance(values, Mapping) else values
            if isinstance(values, dict) and values.get("version", VERSION) != VERSION:
                raise ArgumentError(
                    f"the manifest has the version {values['version']!r}, and this sametoken reads {VERSION}"
                )
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ArgumentError(f"it is not a manifest: {'.'.join(map(str, first['loc']))} {first['msg']}") from None
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ArgumentError(f"a manifest is a dict or its JSON text, not {describe(given)} ({error})") from None

    @property
    def unrepeatable_cause(self) -> str | None:
        """Why no engine gives its outputs any more, if that is so."""
        return old_gpu_cause(self.parts)

    def options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `EngineConfig`. The commit is the named model's, so it does not go with another."""
        if unknown := sorted(self.settings.keys() - set(SETTINGS)):
            raise ArgumentError(f"the manifest has the setting {unknown[0]}, which this sametoken does not know")
        model = str(overrides.get("model", self.model))
        is_same = model == self.model and not os.path.exists(self.model)
        options = {"model": self.model, "revision": self.commit if is_same else None, **self.settings}
        if self.adapter and is_same and not self.commit and not _is_local(model):
            raise ModelError(
                f"the manifest's model is the adapter {model} over {self.adapter.base}, and this machine has no such"
                " folder. Give the adapter's files as model"
            )
        if self.adapter and (not _is_local(model) or _is_local(os.path.join(model, ADAPTER_CONFIG))):
            options |= self.adapter.base_options(overrides)
        return options | dict(overrides)

    def differences(self, parts: Mapping[str, Any]) -> str:
        """Names those of an engine's parts that are not this manifest's. A later release may have more."""

        def described(name: str) -> str:
            was, now = self.parts.get(name), parts.get(name)
            return name if str(was).startswith(_DIGEST) else f"{name} (was {was}, is {now})"

        names = self.parts if self.parts and self.sametoken_version != __version__ else {**self.parts, **parts}
        return ", ".join(described(name) for name in names if self.parts.get(name) != parts.get(name))

    def causes(self, now: "Manifest") -> str:
        """What follows `differences` where an adapter or its base accounts for them."""
        if not self.adapter or all(self.parts.get(name) == now.parts.get(name) for name in ("weights", "architecture")):
            return ""
        lacking = f"the manifest's model is an adapter over {self.adapter.base}, and this one has no adapter"
        causes = self.adapter.causes(now.adapter) if now.adapter else [lacking]
        return f", because {' and '.join(causes)}" if causes else ""


def _is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
