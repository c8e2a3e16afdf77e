"""Each family turns its kind of config.json into a `Model`."""

from collections.abc import Callable
from dataclasses import replace

from ...loader.config import Config
from ..model import Model
from . import gemma3, gpt2, gpt_neo, gpt_neox, gptj, llama, mistral, opt, phi3, qwen, smollm3, whisper

FAMILIES: dict[str, Callable[[Config], Model]] = {
    "gemma3_text": gemma3.build,
    "gpt2": gpt2.build,
    "gpt_neo": gpt_neo.build,
    "gpt_neox": gpt_neox.build,
    "gptj": gptj.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "opt": opt.build,
    "phi3": phi3.build,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "smollm3": smollm3.build,
    "whisper": whisper.build,
}


def build_model(config: Config) -> Model:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        config.refuse(f"the model type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}")
    for option in ("quantization_config", "add_cross_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    if not config.flag("is_causal", True):
        config.refuse("is_causal=false is not supported")
    model = FAMILIES[model_type](config)
    for name in config.items("architectures"):
        if not str(name).endswith(("ForConditionalGeneration" if model.encoder else "ForCausalLM", "Model")):
            config.refuse(f"the architecture {name} is not supported: it does not generate text from its input")
    return replace(model, model_type=model_type)
