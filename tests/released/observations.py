"""What a user can observe of sametoken through its public names alone.

The files in `d9a106c/` hold what these functions gave in that release. They are never edited or recorded again, and
these functions change only to spell out a default of that release. A later release gets a folder of its own.
"""

import dataclasses
import hashlib
import inspect
import json
from pathlib import Path

import numpy as np

import sametoken
import sametoken.hf
import sametoken.ray
from sametoken import LLM, Prompt, SamplingParams, Transcriber
from tests.support.cli import subcommands

RECORDS = Path(__file__).parent / "d9a106c"
SETTINGS = {
    f"{quantize or 'exact'} {kv_dtype}": {"quantize": quantize, "kv_dtype": kv_dtype}
    for quantize in (None, "int8", "int4")
    for kv_dtype in ("float32", "float16")
}
WHISPERS = {"whisper": {}, "whisper-english": {"english": True}}
SPEECH_DEFAULTS = {"vad": False, "multilingual": False}
"""The defaults of that release which have been corrected since."""
JOB_FLAGS = {
    "tiny": ["--temperature", 0.9, "--top-k", 40, "--max-tokens", 256, "--stop", "zz", "--seed", 3, "--system", "Hm"],
    "smol": ["--max-tokens", 10],
}

_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_PROMPTS = [[5], list(range(5, 24)), list(range(7, 147, 2)), Prompt([9, 8, 7], position_ids=[4, 4, 9]), [6, 7]]
_PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, top_logprobs=4),
    SamplingParams(max_tokens=24, temperature=0.9, seed=1, n=2, repetition_penalty=1.2, frequency_penalty=0.1),
    SamplingParams(max_tokens=24, temperature=1.2, seed=2, top_k=60, top_p=0.9, min_p=0.01, logprobs_mode="processed"),
    SamplingParams(max_tokens=12, min_tokens=6, presence_penalty=0.5, logit_bias={1: 9.0, 30: 1.5}),
    SamplingParams(max_tokens=12, temperature=1, seed=-3, json_schema=_SCHEMA),
]


def recorded(name):
    return json.loads((RECORDS / name).read_text())


def text_outputs(model, **options):
    """The fingerprint, and a digest of tokens and log-probabilities."""
    with LLM(model, **options) as llm:
        completions, (score,) = llm.generate(_PROMPTS, _PARAMS), llm.score(list(range(3, 50)), top_logprobs=2)
        assert not any(each.error for each in (*completions, score))
        values = [(each.token_ids, each.logprobs, each.top_logprobs) for each in (*completions, score)]
        return [llm.fingerprint, _digest(values)]


def speech_outputs(model, **options):
    sound = np.random.RandomState(0).randint(-999, 999, 50000).astype(np.int16)
    with Transcriber(model, **options) as transcriber:
        heard = transcriber.transcribe(sound, **SPEECH_DEFAULTS)
        heard += transcriber.transcribe(
            sound, prompt="ab", timestamps=False, temperatures=0.7, seed=4, **SPEECH_DEFAULTS
        )
        assert all(each.token_ids and not each.error for each in heard)
        values = [(t.language, t.token_ids, t.logprobs, [(s.start, s.end) for s in t.segments]) for t in heard]
        return [transcriber.fingerprint, _digest(values)]


def public_names():
    """The attributes of the public classes, and each one's bases."""
    attributes, bases = [], {}
    for module in (sametoken, sametoken.hf, sametoken.ray):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                continue
            bases[path] = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in sorted({*dir(value), *fields}):
                if member.startswith("_") and member not in ("__call__", "__enter__", "__exit__"):
                    continue
                attributes.append(f"{path}.{member}")
    return {"attributes": attributes, "bases": bases}


def commands():
    """For each command, its arguments in order, and what each spelling of each flag takes."""
    described = {}
    for name, command in subcommands().items():
        arguments, flags = [], {}
        for each in command.params:
            shape = {"required": each.required, "repeats": each.multiple or each.nargs == -1, "default": each.default}
            if each.param_type_name == "argument":
                arguments.append(shape)
            else:
                shape |= {"takes_value": not each.is_flag, "variable": each.envvar}
                flags |= dict.fromkeys((*each.opts, *each.secondary_opts), shape)
        described[name] = {"arguments": arguments, "flags": flags}
    return described


def server_surface(server):
    """The routes, the fields of their bodies, and each metric's name with its labels."""
    routes = []
    for path, methods in json.loads(server.fetch("/openapi.json")[1])["paths"].items():
        for method, operation in methods.items():
            routes.append(f"{method} {path}")
            for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
                routes += [f"{method} {path} {media_type} {field}" for field in body["schema"]["properties"]]
    samples = (line.rpartition(" ")[0] for line in server.fetch("/metrics")[1].splitlines())
    return {"routes": sorted(routes), "metrics": sorted(each for each in samples if each.startswith("sametoken_"))}


def _digest(values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
