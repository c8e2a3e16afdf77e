"""Manifests of format 1, which sametoken 0.1 wrote."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend, DeviceWeight
from ..utils.weight_types import CODEBOOK_TYPES, GGUF_TYPES

WRITER = "0.1.0"
_WIDENED_TYPES = {*GGUF_TYPES, *CODEBOOK_TYPES} - {"Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"}
_DIGEST_LENGTH = len("sha256:") + 16


def upgrade_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gets the settings under which today's engine does what 0.1 did. Any format loses its `device`."""
    settings = values.get("settings")
    if not isinstance(settings, dict):
        return values
    settings = {name: value for name, value in settings.items() if name != "device"}
    if values.get("version", 1) != 1:
        return values | {"settings": settings}
    settings = settings | {"generation_config": False, "verbatim_chat": True, "embedded_adapter": False}
    if settings.get("tokenizer_mode", "auto") == "auto":
        settings["tokenizer_mode"] = "verbatim"
    return values | {"version": 2, "sametoken_version": WRITER, "settings": settings}


def old_gpu_cause(parts: Mapping[str, Any]) -> str | None:
    """Why the outputs cannot be computed again, if the Triton backend made them. It wrote its GPU as the `backend`."""
    if (backend := parts.get("backend", "cpu")) == "cpu":
        return None
    return f"an earlier release's GPU backend ({backend}) gave results that no device gives any more"


def old_parts(
    stored: Mapping[str, Any], today: Mapping[str, Any], weights: Sequence[DeviceWeight], backend: Backend
) -> tuple[dict[str, Any], list[str]]:
    """An engine's parts as format 1 had them, and the names of those that cannot be computed and are left as stored."""
    parts = {name: each[:_DIGEST_LENGTH] if str(each).startswith("sha256:") else each for name, each in today.items()}
    parts["backend"] = stored.get("backend")  # `old_gpu_cause` tells of it
    unknown, stored_types = ["architecture"], {_gguf_type(each) for weight in weights for each in _matrices(weight)}
    if widened := ", ".join(sorted(stored_types & _WIDENED_TYPES)):
        parts["numerics"] = f"{today['numerics']} with integer kernels for {widened}, which {WRITER} widened to floats"
    if not old_gpu_cause(stored) and not widened and stored.get("quantize") == today["quantize"]:
        digest = hashlib.sha256(b"".join(_weight_digest(weight, backend) for weight in weights))
        parts["weights"] = f"sha256:{digest.hexdigest()}"[:_DIGEST_LENGTH]
    else:
        unknown.append("weights")
    return parts | {name: stored.get(name) for name in unknown}, unknown


def _weight_digest(weight: DeviceWeight, backend: Backend) -> bytes:
    """Format 1 digested the CPU's memory, after any rounding. Floats are laid out again here, so they may be repacked.

    Integer types still lie as they did, and rounded ones cannot be made again without the kernel, so their words are
    taken as they are. If their packing changes, convert them here, or leave out the part for such a model.
    """
    if any(matrix.data.dtype == np.int32 for matrix in _matrices(weight)):
        digests = [_digest(matrix.data, _gguf_type(matrix)) for matrix in _matrices(*backend.download([weight]))]
    else:
        digests = [_digest(_as_packed(backend.read_weight(weight)))]
    return hashlib.sha256(b"".join(digests)).digest() if len(digests) > 1 else digests[0]


def _matrices(weight: DeviceWeight) -> Sequence[Any]:
    return getattr(weight, "matrices", ())


def _gguf_type(matrix: Any) -> str:
    return matrix.kind.name if hasattr(matrix, "kind") else ""


def _digest(data: NDArray[Any], gguf_type: str = "") -> bytes:
    return hashlib.sha256(f"{data.dtype} {data.shape}{gguf_type}".encode() + data.view(np.uint8).data).digest()


def _as_packed(values: NDArray[Any]) -> NDArray[Any]:
    """A vector was padded. A matrix lay as [panel, pair of inputs, half, input, lane], with bfloat16 pairs as words."""
    if values.ndim == 1:
        return np.pad(values, (0, -len(values) % 16))
    padded = np.pad(values, ((0, -len(values) % 32), (0, values.shape[1] % 2)))
    words = padded.view(np.uint16 if values.dtype == np.float16 else np.uint32)
    panels = words.reshape(len(padded) // 32, 2, 16, padded.shape[1] // 2, -1).transpose(0, 3, 1, 4, 2)
    return np.ascontiguousarray(panels).reshape(len(panels), -1).view(values.dtype)
