"""A manifest says, in JSON, how to make an engine again and how to tell that it is the same."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import pydantic

from ..config import EngineConfig
from ..errors import ArgumentError
from ..migrations.manifests import upgrade_manifest
from ..utils.checks import describe
from ..version import __version__

VERSION = 2
SETTINGS = (
    "quantize",
    "kv_dtype",
    "max_model_len",
    "device",
    "tokenizer_mode",
    "allow_special_tokens",
    "chat_template",
    "verbatim_chat",
    "generation_config",
    "embedded_adapter",
)
"""The options that can change an output."""
_DIGEST = "sha256:"


class Manifest(pydantic.BaseModel, strict=True):
    version: int = VERSION
    sametoken_version: str = __version__  # the release that wrote it
    model: str
    commit: str | None
    settings: dict[str, Any]
    fingerprint: str
    parts: dict[str, Any]

    @classmethod
    def of(cls, config: EngineConfig, commit: str | None, parts: Mapping[str, Any]) -> "Manifest":
        """The fingerprint is the digest of the parts. A part that is given as bytes is written as their digest."""
        parts = {name: _DIGEST + _digest(each) if isinstance(each, bytes) else each for name, each in parts.items()}
        settings = {name: getattr(config, name) for name in SETTINGS} | {"device": config.device.partition(":")[0]}
        fingerprint = _digest(json.dumps(parts, sort_keys=True).encode())
        return cls(
            model=os.fspath(config.model), commit=commit, settings=settings, fingerprint=fingerprint, parts=parts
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

    def options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `EngineConfig`. The commit is the named model's, so it does not go with another."""
        if unknown := sorted(self.settings.keys() - set(SETTINGS)):
            raise ArgumentError(f"the manifest has the setting {unknown[0]}, which this sametoken does not know")
        is_same = str(overrides.get("model", self.model)) == self.model and not os.path.exists(self.model)
        return {"model": self.model, "revision": self.commit if is_same else None, **self.settings, **overrides}

    def differences(self, parts: Mapping[str, Any]) -> str:
        """Names those of an engine's parts that are not this manifest's. A later release may have more."""

        def described(name: str) -> str:
            was, now = self.parts.get(name), parts.get(name)
            return name if str(was).startswith(_DIGEST) else f"{name} (was {was}, is {now})"

        names = self.parts if self.parts and self.sametoken_version != __version__ else {**self.parts, **parts}
        return ", ".join(described(name) for name in names if self.parts.get(name) != parts.get(name))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
