"""A manifest says, in JSON, how to make an engine again and how to tell that it is the same."""

import json
import os
from collections.abc import Mapping
from typing import Any

import pydantic

from ..config import EngineConfig
from ..errors import ArgumentError, ModelError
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


class Manifest(pydantic.BaseModel, strict=True):
    version: int = VERSION
    sametoken_version: str = __version__  # the release that wrote it
    model: str
    commit: str | None
    settings: dict[str, Any]
    fingerprint: str
    parts: dict[str, Any]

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

    def check(self, other: "Manifest") -> None:
        if differences := self.differences(other):
            raise ModelError(f"{other.model} is not the manifest's model. It differs in: {differences}")

    def differences(self, other: "Manifest") -> str:
        """How the other's fingerprint differs from this one's. Empty if it does not."""
        if other.fingerprint == self.fingerprint:
            return ""

        def described(name: str) -> str:
            was, now = self.parts.get(name), other.parts.get(name)
            return name if str(was).startswith("sha256:") else f"{name} (was {was}, is {now})"

        names = [name for name in self.parts | other.parts if self.parts.get(name) != other.parts.get(name)]
        if self.parts and self.sametoken_version != other.sametoken_version:  # a later release may digest more parts
            names = [name for name in names if name in self.parts]
            if not names:
                return ""
        if "quantize" in names and "weights" in names:  # they are digested as they are loaded
            names.remove("weights")
        return ", ".join(map(described, names)) or "the fingerprint alone"


def settings_of(config: EngineConfig) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in SETTINGS}
    return values | {"kv_dtype": str(config.kv_dtype), "device": config.device.partition(":")[0]}
