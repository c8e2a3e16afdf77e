"""LoRA adapters with random weights."""

import peft
import torch
import transformers


def adapted(base, *, size=0.1, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **options)).eval()
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight) * size
    return model
