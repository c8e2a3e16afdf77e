"""Manifests of format 1, which sametoken 0.1 wrote."""

from typing import Any


def upgrade_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gets the settings under which today's engine does what 0.1 did. Anything else comes back as it is."""
    settings = values.get("settings")
    if values.get("version", 1) != 1 or not isinstance(settings, dict):
        return values
    settings = settings | {"generation_config": False, "verbatim_chat": True, "embedded_adapter": False}
    if settings.get("tokenizer_mode", "auto") == "auto":
        settings["tokenizer_mode"] = "verbatim"
    return values | {"version": 2, "sametoken_version": "0.1.0", "settings": settings}
