"""A drop-in for transformers' `generate` that runs on sametoken's engine. It needs the `hf` extra."""

from ..utils.extras import require_extra

require_extra("sametoken.hf", "hf", "torch", "transformers")

from .entry import decode, generate  # noqa: E402
from .rollouts import grpo_rollout  # noqa: E402

__all__ = ["decode", "generate", "grpo_rollout"]
