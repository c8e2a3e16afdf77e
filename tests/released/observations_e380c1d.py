"""The families, file types and settings that `e380c1d` added, through public names alone.

The files in `e380c1d/` hold what these functions gave in that release, and are never edited or recorded again.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from sametoken import LLM, SamplingParams, Transcriber
from tests.support.checkpoints import SCHEMA
from tests.support.gguf_blocks import write_quantized
from tests.support.gguf_files import LOSSLESS, write_gguf
from tests.support.mxfp4 import write_mxfp4

RECORDS = Path(__file__).parent / "e380c1d"
SETTINGS = {
    "exact float32": {"kv_dtype": "float32"},
    "exact float16": {"kv_dtype": "float16"},
    "exact int8": {"kv_dtype": "int8"},
    "int8 float32": {"quantize": "int8"},
    "int4 int8": {"quantize": "int4", "kv_dtype": "int8"},
}
JOB_FLAGS = {
    "chat.jsonl": ["--temperature", 0.9, "--seed", 3, "--system", "Hm"],
    "table.parquet": ["--template", "Describe {city}.", "--max-tokens", 80, "--json-schema", json.dumps(SCHEMA)],
}
"""By output. Each job ran on the tiny Llama in a folder called `model`. Its input is `NAME-input.*`."""
MANIFEST_OPTIONS = {"plain": {}, "set": {"quantize": "int8", "max_model_len": 200, "allow_special_tokens": True}}

_PROMPTS = [[5], list(range(5, 24)), list(range(7, 147, 2)), [6, 7], [9, 8, 7], [9, 8], [4, 5], [4, 6]]
_PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, top_logprobs=4),
    SamplingParams(max_tokens=24, temperature=0.9, seed=1, n=2, repetition_penalty=1.2, frequency_penalty=0.1),
    SamplingParams(max_tokens=24, temperature=1.2, seed=2, top_k=60, top_p=0.9, min_p=0.01, logprobs_mode="processed"),
    SamplingParams(max_tokens=10, min_tokens=3, num_beams=3, n=2, length_penalty=0.7, repetition_penalty=1.1),
    SamplingParams(max_tokens=12, temperature=1, seed=-3, json_schema=SCHEMA),
    SamplingParams(max_tokens=12, temperature=1, seed=4, regex="(the |[a-e]{2}, ){3,9}"),
    SamplingParams(max_tokens=12, temperature=1, seed=5, choice=["the other", "the one", "none"]),
    SamplingParams(max_tokens=12, temperature=1, seed=6, grammar='start: "(" start* ")" | /[a-t]/'),
]


def recorded(name):
    return json.loads((RECORDS / name).read_text())


def model_of(case, folder, checkpoint):
    """A case is a variant, perhaps after the kind of file that holds it."""
    kind, *names = case.split()
    if kind == "gguf":
        return write_gguf(folder / "model.gguf", names[0], **LOSSLESS.get(names[0], {}))
    if kind == "blocks":
        return write_quantized(folder / "model.gguf", names[0], *([names[1:]] if names[1:] else []))
    if kind == "mxfp4":
        return write_mxfp4(folder)
    return _write_adapter(folder, checkpoint("llama")) if kind == "adapter" else checkpoint(kind)


def text_outputs(model, **options):
    """The fingerprint, and a digest of tokens and log-probabilities."""
    with LLM(model, **options) as llm:
        completions = llm.generate(_PROMPTS, _PARAMS)
        scores = [llm.score([3, 4], list(range(5, 50)), top_logprobs=2, temperature=each)[0] for each in (0, 0.7)]
        assert not any(each.error for each in (*completions, *scores))
        values = [(each.token_ids, each.logprobs, each.top_logprobs) for each in (*completions, *scores)]
        return [llm.fingerprint, _digest([values, [each.beam_score for each in completions]])]


def speech_outputs(model, settings, **options):
    """`settings` are those that were that release's defaults."""
    sound = np.random.RandomState(0).randint(-999, 999, 50000).astype(np.int16)
    with Transcriber(model, **options) as transcriber:
        heard = transcriber.transcribe(sound, **settings | {"word_timestamps": True, "multilingual": True})
        heard += transcriber.transcribe(sound, **settings | {"num_beams": 2, "length_penalty": 0.5, "temperatures": 0})
        assert all(each.token_ids and not each.error for each in heard)
        words = [(w.word, w.start, w.end, w.probability) for s in heard[0].segments for w in s.words]
        values = [(t.language, t.token_ids, t.logprobs, [(s.start, s.end) for s in t.segments]) for t in heard]
        return [transcriber.fingerprint, _digest([values, words])]


def chat_outputs(llm):
    """What a manifest's engine must give again."""
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34</s>"}]
    params = SamplingParams(max_tokens=12, temperature=1, seed=0)
    (reply,) = llm.chat([{"role": "user", "content": parts}], params)
    return _digest([reply.prompt_token_ids, reply.token_ids, reply.logprobs])


def _write_adapter(folder, base):
    random, prefix = np.random.RandomState(0), "base_model.model.model.layers.1.self_attn.q_proj"
    shapes = {f"{prefix}.lora_A.weight": (4, 72), f"{prefix}.lora_B.weight": (72, 4)}
    tensors = {name: np.float32(random.randint(-999, 999, shape) / 9999) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    return folder


def _digest(values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
