"""Weights from the disk cache, and whole processes that share one."""

import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from sametoken import LLM, SametokenError, Transcriber
from sametoken.backends.cpu.tuning import tuner
from sametoken.config import EngineConfig
from sametoken.loader import file_version
from tests.support.adapters import adapted
from tests.support.candidates import use_twelve_bits
from tests.support.checkpoints import build_model, edit_json, edit_tensors, named_weights, write_checkpoint
from tests.support.codebook_blocks import write_mixed
from tests.support.disk import entries, flip, tensor_reads
from tests.support.engines import exactly, random_prompt
from tests.support.gguf_blocks import write_quantized
from tests.support.mxfp4 import write_mxfp4
from tests.support.whisper import noise

PROMPT, PARAMS = random_prompt(70), exactly(8, top_logprobs=2)
CHILD = f"""
import os, signal, sys
from sametoken import LLM, SamplingParams
from sametoken.utils import disk_store

model, root, fatal = sys.argv[1:]
write, count = disk_store.write_entry, iter(range(99))

def write_and_die(file, *rest):
    write(file, *rest)
    if next(count) == int(fatal):
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

disk_store.write_entry = write_and_die
(each,) = LLM(model, disk_cache=root).generate([{PROMPT}], SamplingParams(max_tokens=8, ignore_eos=True))
print(each.token_ids, each.logprobs)
"""


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def outcome(model, **options):
    with LLM(model, **options) as llm:
        return llm.generate([PROMPT], PARAMS)[0], llm.fingerprint


def child(model, root, fatal_write=-1):
    return subprocess.Popen([sys.executable, "-c", CHILD, model, root, str(fatal_write)], stdout=subprocess.PIPE)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"draft": "self"}),
        ("gpt2", {"quantize": "int8"}),
        ("gemma3", {"quantize": "int4", "draft": "gemma3"}),
        ("mtp", {"draft": "mtp"}),
        ("t5", {}),
        *((kind, {}) for kind in ("gguf", "codebooks", "mxfp4", "shards", "adapter")),
    ],
    ids=str,
)
def test_a_second_start_reads_no_tensor_and_equals_a_cold_run(checkpoint, tmp_path, root, kind, options):
    model = {
        "mtp": lambda: checkpoint("qwen3.5", mtp=True),
        "gguf": lambda: write_quantized(tmp_path / "model.gguf"),
        "codebooks": lambda: write_mixed(tmp_path / "model.gguf"),
        "mxfp4": lambda: write_mxfp4(tmp_path / "model"),
        "shards": lambda: checkpoint("llama", shard_size="30KB"),
        "adapter": lambda: adapted(checkpoint("llama")).save_pretrained(tmp_path / "lora") or tmp_path / "lora",
    }.get(kind, lambda: checkpoint(kind))()
    if options.get("draft") == kind != "mtp":
        options = options | {"draft": checkpoint(kind, noise=0.08)}
    cold = outcome(model, draft_tokens=3, **options)
    assert outcome(model, disk_cache=root, draft_tokens=3, **options) == cold
    with tensor_reads() as read:
        warm = outcome(model, disk_cache=root, draft_tokens=3, **options)
    assert (warm, read.call_count) == (cold, 0)
    assert warm[0].stats.accepted == cold[0].stats.accepted
    assert warm[0].stats.cached_tokens == (0 if kind == "t5" else 48 if kind == "mtp" else 64)


@pytest.mark.parametrize("has_exceptions", [True, False])
def test_weights_in_twelve_bits_are_digested_mapped_and_updated(tmp_path, root, monkeypatch, has_exceptions):
    def rounded(tensor):
        return (tensor if has_exceptions else tensor + tensor.sign() / 4).bfloat16()

    sizes = {"hidden_size": 96, "intermediate_size": 128}  # the zeros that pad a panel are exceptions
    folder = write_checkpoint(tmp_path / "model", "llama", **sizes)
    edit_tensors(folder, lambda tensors: {name: rounded(each) for name, each in tensors.items()})
    cold = outcome(folder)
    use_twelve_bits(monkeypatch.setattr)
    assert outcome(folder, disk_cache=root, threads=4) == cold
    with LLM(folder, disk_cache=root) as llm:
        weights = llm._engine.models.target.weights.values()
        sides = [each.side for stack in weights for each in getattr(stack, "matrices", ()) if hasattr(each, "side")]
        assert max(map(len, sides)) if has_exceptions else not min(map(len, sides))
        assert (llm.generate([PROMPT], PARAMS)[0], llm.fingerprint) == cold
        llm.load_weights([(name, rounded(each)) for name, each in named_weights(build_model("llama", **sizes))])
        assert (llm.generate([PROMPT], PARAMS)[0], llm.fingerprint) == cold


def test_pages_outlast_the_tuners_choice_of_a_packing(checkpoint, root):
    for verdict, cached_tokens in ((False, 0), (True, 64)):
        with mock.patch.object(tuner, "prefers_twelve_bits", return_value=verdict):
            assert outcome(checkpoint("llama"), disk_cache=root)[0].stats.cached_tokens == cached_tokens


def test_a_transcript_from_cached_weights_equals_a_cold_one(whisper, root):
    def transcribe(**options):
        with Transcriber(whisper(), draft=whisper(noise=0.05), **options) as transcriber:
            return transcriber.transcribe(noise(1.2), language="en", vad=False)

    cold, first = transcribe(), transcribe(disk_cache=root)
    with tensor_reads() as read:
        assert transcribe(disk_cache=root) == first == cold
    assert not read.called


@pytest.mark.parametrize("change", ["edited", "replaced", "config", "quantize", "kv_dtype"])
def test_nothing_stale_is_used_after_a_change(checkpoint, folder, root, monkeypatch, change):
    monkeypatch.setattr(file_version, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(file_version, "_NUM_SAMPLES", 1)
    before, path = outcome(folder, disk_cache=root), folder / "model.safetensors"
    status = path.stat()
    if change == "edited":
        path.write_bytes((checkpoint("llama", seed=1) / path.name).read_bytes())
    elif change == "replaced":
        os.replace(shutil.copy(checkpoint("llama", seed=1) / path.name, root / "new"), path)
    elif change == "config":
        edit_json(folder / "config.json", rms_norm_eps=0.1)
    if change in ("edited", "replaced"):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    options = {change: "int8"} if change in ("quantize", "kv_dtype") else {}
    after = outcome(folder, disk_cache=root, **options)
    assert after == outcome(folder, **options)
    assert after[0].logprobs != before[0].logprobs


def test_an_adapter_that_is_saved_again_or_scaled_is_merged_again(checkpoint, tmp_path, root):
    seen = set()
    for size, alpha in ((0.1, 8), (0.2, 8), (None, 16)):
        if size:
            adapted(checkpoint("llama"), size=size).save_pretrained(tmp_path / "lora")
        edit_json(tmp_path / "lora/adapter_config.json", lora_alpha=alpha)
        cached = outcome(tmp_path / "lora", disk_cache=root)
        assert cached == outcome(tmp_path / "lora")
        seen.add(cached[1])
    assert len(seen) == 3


def test_a_copy_of_a_model_shares_its_weights_and_pages(checkpoint, folder, root):
    outcome(checkpoint("llama"), disk_cache=root)
    count = len(entries(root))
    assert outcome(folder, disk_cache=root)[0].stats.cached_tokens == 64
    assert len(entries(root)) == count + 1


def test_files_with_fixed_times_differ_by_their_contents_and_one_that_changes_has_no_identity(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    version = file_version.FileVersion(path)
    assert version.identity()
    with mock.patch.object(file_version, "_settled_status", return_value=(1,)):
        old = file_version.FileVersion(path).identity()
        path.write_bytes(b"new")
        assert file_version.FileVersion(path).identity() != old
    assert version.identity() is None


def test_a_flipped_byte_in_any_entry_changes_nothing_and_is_mended(checkpoint, root):
    cold = outcome(model := checkpoint("qwen3.5"))
    outcome(model, disk_cache=root)
    for path in entries(root):
        whole = path.read_bytes()
        flip(path, len(whole) // 3)
        assert outcome(model, disk_cache=root) == cold
        with tensor_reads() as read:
            assert outcome(model, disk_cache=root)[0].stats.cached_tokens >= 48
        assert not read.called
        path.write_bytes(whole)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(("fatal_write", "cached_tokens"), [(0, 0), (4, 32)], ids=["weights", "the third page"])
def test_a_kill_in_the_middle_of_a_write_changes_nothing(checkpoint, root, fatal_write, cached_tokens):
    with child(model := checkpoint("llama"), root, fatal_write) as process:
        assert process.wait() == -signal.SIGKILL
    assert [path.suffix for path in entries(root)].count(".tmp") == 1
    assert (after := outcome(model, disk_cache=root)) == outcome(model)
    assert after[0].stats.cached_tokens == cached_tokens
    assert {path.suffix for path in entries(root)} == {""}


def test_two_processes_fill_one_cache_at_once(checkpoint, root):
    processes = [child(model := checkpoint("llama"), root), child(model, root)]
    cold = outcome(model)
    assert {each.communicate()[0].decode().strip() for each in processes} == {f"{cold[0].token_ids} {cold[0].logprobs}"}
    with tensor_reads() as read:
        warm = outcome(model, disk_cache=root)
    assert (warm, warm[0].stats.cached_tokens, read.call_count) == (cold, 64, 0)


@pytest.mark.parametrize("options", [{"draft": "self", "draft_tokens": 2}, {"quantize": "int8"}], ids=str)
def test_updated_weights_neither_use_the_cache_nor_change_it(checkpoint, root, options):
    old = outcome(model := checkpoint("llama"), disk_cache=root, **options)
    stored = {path: path.read_bytes() for path in entries(root)}
    with LLM(model, disk_cache=root, **options) as llm:
        llm.load_weights(named_weights(build_model("llama", seed=1)))
        assert (llm.generate([PROMPT], PARAMS)[0], llm.fingerprint) == outcome(checkpoint("llama", seed=1), **options)
        llm.generate([random_prompt(40, seed=1)], PARAMS)
    assert {path: path.read_bytes() for path in entries(root)} == stored
    assert outcome(model, disk_cache=root, **options) == old


@pytest.mark.parametrize("fault", ["too small", "not a folder"])
def test_a_cache_that_cannot_be_written_costs_one_notice(checkpoint, root, caplog, fault):
    options = {"disk_cache_gb": 1e-6} if fault == "too small" else {}
    if fault == "not a folder":
        root.write_text("a file")
    assert outcome(checkpoint("llama"), disk_cache=root, **options) == outcome(checkpoint("llama"))
    assert sum("disk cache" in message for message in caplog.messages) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count them as used")
def test_mapped_weights_do_not_count_as_room_for_the_kv_cache(checkpoint, root):
    def capacity(**options):
        with LLM(checkpoint("llama"), **options) as llm:
            return llm._engine.client.call(lambda core: core.stats().cache_capacity_tokens)

    with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=10**6)):
        assert capacity(disk_cache=root) < capacity()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"disk_cache": each}, "disk_cache must be True, False or a folder") for each in ("", 1, b"a", "a\0")),
        *(({"disk_cache": True, "disk_cache_gb": each}, "disk_cache_gb must be") for each in (0, float("nan"), "1")),
        ({"disk_cache_gb": 5}, "Set disk_cache too"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(SametokenError, match=message):
        EngineConfig("model", **options)


def test_the_flag_takes_a_folder_or_none_and_never_a_prompt_or_a_model(run, checkpoint, root):
    model, rest = checkpoint("llama"), ("--max-tokens", 2)
    with mock.patch("sametoken.runtime.disk_cache.machine", cache_folder=lambda: root / "default", num_cores=lambda: 1):
        results = [run("generate", model, "Hi", "--disk-cache", *each, *rest) for each in ((), (root,))]
    assert [(each.code, each.out) for each in results] == [(0, run("generate", model, "Hi", *rest).out)] * 2
    assert entries(root / "default")
    assert entries(root)
    for words in ((model, "--disk-cache", "Hi"), ("--disk-cache", model, "Hi"), ("--disk-cache", "owner/model")):
        code, _, error = run("generate", *words)
        assert (code, "does not look like its folder" in error) == (2, True)
