"""The same bits on other CPUs, in another floating-point mode, and as when they were recorded."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sametoken.backends.interface import NUMERICS_VERSION
from sametoken.kernels.language.cpu.target import CPU_FEATURES, IS_X86, TILE_VECTORS
from tests.support.checkpoints import edit_tensors
from tests.support.codebook_blocks import write_mixed
from tests.support.gguf_blocks import LATER_KINDS, write_quantized
from tests.support.mxfp4 import write_mxfp4
from tests.support.quantized import write_every_type

# Never edit a digest that is here.
DIGESTS = {
    1: "56b712e03e9b5c90 a30fee310be6bebf 35542ccb5cf00812",
    2: "56b712e03e9b5c90 b755f51c4b32bde1 c376add7659c7da2 3237f2c86e719bb3",
}
# Between them, these use every kernel that the folders above do not. Each has a digest of its own.
FAMILY_DIGESTS = {
    "qwen3.5-moe": "9905754547072942",
    "granite-hybrid-moe": "0edb576e059f6d40",
    "lfm2-moe": "ca4ff293bd4defbd",
    "qwen3-next": "5726020412dab31f",
    "qwen3-vl": "3507f4c4c53b4ccd",
    "qwen3-vl-moe": "6fbb9ac572862a25",
    "gemma4-unified": "aa3622c55ee4d5d9",
    "glm4-moe": "77766c1d7564d673",
    "nemotron-h": "2308a388da04d01f",
    "deepseek-v2": "b46d8d9621b1db0e",
    "deepseek-v3": "e7fa92237c7f9b19",
    "glm4-moe-lite": "420cf633540d1d93",
    "gemma2": "5fea10e06831fc70",
    "gemma4": "2f4d8d26f3a732f7",
    "gemma4-moe": "21af3c33e9844c35",
    "ministral3": "6d59e832c885acb1",
    "gpt-oss": "ecc1a5867efce6c8",
    "mxfp4": "c47ee5f2c6ba54bf",
    "flan-t5": "450683b255e6c5fb",
    "marian": "1d0fede1f5b77535",
}
# The first file has every type in PINNED_KINDS.
GGUF_DIGESTS = {"llama": "b28190417ac7ef2e", "qwen3.5-moe": "586183048464b738", "gpt-oss": "2da74ce1f639f518"}
GGUF_TYPE_DIGESTS = {"Q4_1": "de3c1ad3cfff12a2"}  # each other type has a file of its own
LATER_KINDS_DIGEST = "5f25f8c09ee74091"  # of one file, with experts
CODEBOOK_DIGEST = "39e4415158cec690"  # of one file with every type in MIXED_KINDS
QUANTIZED_SAFETENSORS_DIGEST = "cfdd39257cddb250"  # of one checkpoint with every type
INT8_CACHE_DIGESTS = {"gemma4": "d0b0b245fc918ae2", "llama": "b5c7cb8746c0174e"}  # with and without a rotation
*_BY_SETTING, _WHISPER_DIGEST = DIGESTS[NUMERICS_VERSION].split()
# By the names that `arguments_for` takes, in the order in which digest.py prints them.
PINNED = {
    "settings": " ".join(_BY_SETTING),
    "whisper": _WHISPER_DIGEST,
    **{f"family:{name}": each for name, each in FAMILY_DIGESTS.items()},
    **{f"gguf:{name}": each for name, each in GGUF_DIGESTS.items()},
    **{f"gguf-type:{name}": each for name, each in GGUF_TYPE_DIGESTS.items()},
    "later-kinds": LATER_KINDS_DIGEST,
    "codebooks": CODEBOOK_DIGEST,
    "safetensors": QUANTIZED_SAFETENSORS_DIGEST,
    **{f"int8-cache:{name}": each for name, each in INT8_CACHE_DIGESTS.items()},
}
EXPECTED = " ".join(PINNED.values())
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


def write_subnormal(source, folder):
    """A model whose result hangs on subnormal numbers."""

    def shrink_values(tensors):
        for name in ("v_proj.weight", "v_proj.bias"):
            tensors[f"model.layers.0.self_attn.{name}"] *= 2.0**-127
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2.0**127

    edit_tensors(shutil.copytree(source, folder), shrink_values)
    return folder


@pytest.fixture(scope="module")
def arguments_for(checkpoint, whisper, tmp_path_factory):
    """Writes the models of one entry of PINNED, and gives digest.py's arguments for them."""

    @functools.cache
    def arguments(name):
        folder = tmp_path_factory.mktemp("digest")
        file = folder / "model.gguf"
        match name.split(":"):
            case ["settings"]:
                subnormal = write_subnormal(checkpoint("llama-tied-biased"), folder / "model")
                return [subnormal, *map(checkpoint, ("llama", "llama3", "mistral", "gpt2", "gpt2-options"))]
            case ["whisper"]:
                return [f"--whisper={whisper()}"]
            case ["family", "mxfp4"]:
                write_mxfp4(folder)
                return [f"--alone={folder}"]
            case ["family", "qwen3.5-moe" as variant]:  # so that a recurrent layer logs drafts and replays them
                return [f"--alone={checkpoint(variant)}", f"--drafts-for-itself={checkpoint(variant)}"]
            case ["family", variant]:
                return [f"--alone={checkpoint(variant)}"]
            case ["gguf", variant]:
                return [f"--gguf={write_quantized(file, variant)}"]
            case ["gguf-type", kind]:
                return [f"--gguf={write_quantized(file, kinds=[kind])}"]
            case ["later-kinds"]:
                return [f"--gguf={write_quantized(file, 'mixtral', LATER_KINDS)}"]
            case ["codebooks"]:
                return [f"--gguf={write_mixed(file)}"]
            case ["safetensors"]:  # like a GGUF file, it takes no `quantize`
                return [f"--gguf={write_every_type(folder / 'model')}"]
            case ["int8-cache", variant]:
                return [f"--int8-cache={checkpoint(variant)}"]

    return arguments


@pytest.fixture(scope="module")
def folders(arguments_for):
    return [argument for name in PINNED for argument in arguments_for(name)]


def digest(folders, *flags, **environment):
    command = [sys.executable, "-P", Path(__file__).parent / "support" / "digest.py", *folders, *flags]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.cross_compile
def test_a_cpu_without_vector_extensions_gives_the_same_bits(folders):
    assert digest(folders, "--candidates", NUMBA_CPU_NAME="generic") == EXPECTED


@pytest.mark.skipif("+avx512f" not in CPU_FEATURES, reason="needs a CPU that runs AVX2 code but would not choose it")
@pytest.mark.cross_compile
def test_avx2_gives_the_same_bits(folders):
    assert digest(folders, **AVX2) == EXPECTED
    assert digest(folders, "--candidates", **AVX2) == EXPECTED
    # Its 16-bit sums could overflow with extreme codes and inputs, which random ones never are.
    tests = [Path(__file__).parent / f"kernels/cpu/test_{name}.py" for name in ("gguf_matmul", "codebook_matmul")]
    tests += [Path(__file__).parent / f"backends/cpu/test_{name}.py" for name in ("scaled_blocks", "candidates")]
    command = [sys.executable, "-m", "pytest", "--noconftest", *tests]
    result = subprocess.run(command, env=os.environ | AVX2, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(TILE_VECTORS == 2, reason="this CPU uses those tiles anyway")
@pytest.mark.cross_compile
def test_the_tiles_of_avx512_give_the_same_bits(folders, tmp_path):
    assert digest(folders, "--wide-tiles", "--candidates", SAMETOKEN_CACHE_DIR=str(tmp_path)) == EXPECTED


@pytest.mark.skipif(not IS_X86, reason="it compiles for x86")
@pytest.mark.parametrize("features", ["+avx2,+fma,+avxvnni", "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512vnni"])
@pytest.mark.cross_compile
def test_the_integer_kernel_compiles_for_vnni(features, tmp_path):
    code = (
        "from sametoken.kernels import layouts; from sametoken.kernels.cpu import integer_matmul;"
        "assert integer_matmul.integer_methods(layouts.BY_BITS[8])[0].kernel.object_code()"
    )
    environment = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "SAMETOKEN_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# These come last: by then the other worker has compiled this CPU's kernels.
def test_outputs_are_those_recorded_for_this_numerics_version(folders):
    assert digest(folders) == EXPECTED


def test_the_tuners_candidates_and_twelve_bits_change_no_bit(folders):
    assert digest(folders, "--candidates") == EXPECTED


def test_flush_to_zero_changes_no_bit(folders):
    assert digest(folders, "--flush-to-zero") == EXPECTED
