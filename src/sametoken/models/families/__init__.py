"""Each family reads its kind of config.json as an `Architecture`."""

from collections.abc import Callable

from ...checkpoints.config import Config
from ..architecture import Architecture
from . import gpt2, llama, mistral

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": gpt2.read,
    "llama": llama.read,
    "mistral": mistral.read,
}


def read_architecture(config: Config) -> Architecture:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        config.refuse(f"the model type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}")
    for name in config.items("architectures"):
        if not str(name).endswith(("ForCausalLM", "Model")):
            config.refuse(f"the architecture {name} is not supported: it does not generate text")
    for option in ("quantization_config", "add_cross_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    return FAMILIES[model_type](config)
