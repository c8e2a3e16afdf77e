"""For each numeric setting, prints a digest of many outputs of the given checkpoints. It runs as a process."""

import hashlib
import importlib.util
import itertools
import sys
from pathlib import Path

if "--flush-to-zero" in sys.argv:
    import numpy as np
    import torch

    assert torch.set_flush_denormal(True)  # threads started later inherit the mode
    assert np.float32(1e-30) * np.float32(1e-10) == 0

if "--wide-tiles" in sys.argv:  # AVX-512's, set before any kernel is defined. They need a code cache of their own.
    name, package = "sametoken.kernels.language.cpu.target", Path(importlib.util.find_spec("sametoken").origin).parent
    spec = importlib.util.spec_from_file_location(name, package / "kernels/language/cpu/target.py")
    target = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(target)
    target.TILE_ROWS, target.TILE_VECTORS = 12, 2

import numpy as np

from sametoken import LLM, SamplingParams, Transcriber

if "--candidates" in sys.argv:
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support import candidates

    candidates.use_twelve_bits()
    candidates.use_every_plan_in_turn()

SETTINGS = [{}, {"quantize": "int8"}, {"quantize": "int4", "kv_dtype": "float16"}]
PARAMS = [
    SamplingParams(max_tokens=24, ignore_eos=True, top_logprobs=4),
    SamplingParams(max_tokens=24, temperature=0.9, seed=1, repetition_penalty=1.2, frequency_penalty=0.1),
    SamplingParams(max_tokens=24, temperature=1.2, seed=2, top_k=60, top_p=0.9, min_p=0.01, logprobs_mode="processed"),
]


def add_outputs(digest, folder, **options):
    with LLM(folder, threads=2, **options) as llm:
        for completion in llm.generate([list(range(5, 5 + length)) for length in (1, 19, 70)], PARAMS):
            assert not completion.error
            digest.update(repr((completion.token_ids, completion.logprobs, completion.top_logprobs)).encode())


digests = [hashlib.sha256() for _ in SETTINGS]
folders = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
for folder, (options, digest) in itertools.product(folders, zip(SETTINGS, digests, strict=True)):
    add_outputs(digest, folder, **options)
for folder in (argument.removeprefix("--whisper=") for argument in sys.argv if argument.startswith("--whisper=")):
    digests.append(hashlib.sha256())
    with Transcriber(folder, threads=2) as transcriber:
        (heard,) = transcriber.transcribe(
            np.random.RandomState(0).randint(-999, 999, 50000).astype(np.int16), vad=False
        )
        assert heard.token_ids
        digests[-1].update(repr((heard.token_ids, heard.logprobs)).encode())
for folder in (argument.removeprefix("--alone=") for argument in sys.argv if argument.startswith("--alone=")):
    digests.append(hashlib.sha256())
    drafter = {"draft": folder} if f"--drafts-for-itself={folder}" in sys.argv else {}
    for options in SETTINGS:
        add_outputs(digests[-1], folder, draft_tokens=2, **drafter, **options)
for file in (argument.removeprefix("--gguf=") for argument in sys.argv if argument.startswith("--gguf=")):
    digests.append(hashlib.sha256())
    add_outputs(digests[-1], file, draft_tokens=2)
for folder in (argument.removeprefix("--int8-cache=") for argument in sys.argv if argument.startswith("--int8-cache=")):
    digests.append(hashlib.sha256())
    add_outputs(digests[-1], folder, draft_tokens=2, kv_dtype="int8")
print(*(digest.hexdigest()[:16] for digest in digests))
