"""Each family reads its kind of config.json as an `Architecture`."""

from collections.abc import Callable

from ...checkpoints.config import Config
from ..architecture import Architecture
from . import gemma3, gpt2, gpt_neo, gpt_neox, gptj, llama, mistral, opt, phi3, qwen, whisper

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gemma3_text": gemma3.read,
    "gpt2": gpt2.read,
    "gpt_neo": gpt_neo.read,
    "gpt_neox": gpt_neox.read,
    "gptj": gptj.read,
    "llama": llama.read,
    "mistral": mistral.read,
    "opt": opt.read,
    "phi3": phi3.read,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "whisper": whisper.read,
}


def read_architecture(config: Config) -> Architecture:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        config.refuse(f"the model type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}")
    for name in config.items("architectures"):
        if not str(name).endswith(("ForConditionalGeneration" if model_type == "whisper" else "ForCausalLM", "Model")):
            config.refuse(f"the architecture {name} is not supported: it does not generate text from its input")
    for option in ("quantization_config", "add_cross_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    if not config.flag("is_causal", True):
        config.refuse("is_causal=false is not supported")
    return FAMILIES[model_type](config)
