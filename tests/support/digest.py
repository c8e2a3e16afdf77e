"""For each numeric setting, prints a digest of many outputs of the given checkpoints.

The flags that change how the CPU computes need a process of their own.
"""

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


def digests_of(arguments, device="cpu"):
    """The arguments are those of the command line."""

    def given(flag):
        return [argument.removeprefix(flag) for argument in arguments if argument.startswith(flag)]

    arguments = list(map(str, arguments))
    folders = [argument for argument in arguments if not argument.startswith("--")]
    digests = [hashlib.sha256() for _ in SETTINGS]
    for folder, (options, digest) in itertools.product(folders, zip(SETTINGS, digests, strict=True)):
        add_outputs(digest, folder, device=device, **options)
    for folder in given("--whisper="):
        digests.append(hashlib.sha256())
        with Transcriber(folder, threads=2, device=device) as transcriber:
            (heard,) = transcriber.transcribe(
                np.random.RandomState(0).randint(-999, 999, 50000).astype(np.int16), vad=False
            )
            assert heard.token_ids
            digests[-1].update(repr((heard.token_ids, heard.logprobs)).encode())
    for folder in given("--alone="):
        digests.append(hashlib.sha256())
        drafter = {"draft": folder} if folder in given("--drafts-for-itself=") else {}
        for options in SETTINGS:
            add_outputs(digests[-1], folder, device=device, draft_tokens=2, **drafter, **options)
    for file in given("--gguf="):
        digests.append(hashlib.sha256())
        add_outputs(digests[-1], file, device=device, draft_tokens=2)
    for folder in given("--int8-cache="):
        digests.append(hashlib.sha256())
        add_outputs(digests[-1], folder, device=device, draft_tokens=2, kv_dtype="int8")
    return " ".join(digest.hexdigest()[:16] for digest in digests[0 if folders else len(SETTINGS) :])


if __name__ == "__main__":
    print(digests_of(sys.argv[1:]))
