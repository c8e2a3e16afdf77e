"""The programs in the docs of `e380c1d` still run. `e380c1d/docs/` has the code blocks of each page."""

import shlex
from pathlib import Path

import pytest

from tests.released.observations_e380c1d import RECORDS
from tests.support.checkpoints import EOS, edit_json
from tests.support.gguf_blocks import write_quantized
from tests.support.gpu import on_gpu
from tests.support.pages import code_blocks, run_python, write_recordings
from tests.support.server import serving
from tests.support.whisper import TINY
from tests.test_examples import PAGES

RELEASED = sorted((RECORDS / "docs").glob("*.md"))
TODAYS = [code_blocks(page, "python") for page in PAGES]


@pytest.mark.parametrize("page", [page for page in RELEASED if code_blocks(page, "python")], ids=lambda page: page.stem)
def test_the_python_of_a_released_page_runs(page, tmp_path, monkeypatch):
    if code_blocks(page, "python") in TODAYS:
        pytest.skip("today's docs have the same program, and tests/test_examples.py runs it")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)
    run_python(page)


def commands(*names):
    """Each one's arguments, and what is piped into it."""
    for name in names:
        for line in "".join(code_blocks(RECORDS / "docs" / name, "sh")).splitlines():
            piped, _, command = line.removesuffix("&").rpartition(" | ")
            if command.startswith("sametoken "):
                stdin = shlex.split(piped)[1].replace(r"\n", "\n") if piped else ""
                yield shlex.split(command, comments=True)[1:], stdin.encode()


# The replay in evaluation.md reads the output of a job in jobs.md.
@pytest.mark.parametrize(
    "pages",
    ["README.md", "cli.md", "gguf.md", "jobs.md evaluation.md", "server.md", "transcription.md", on_gpu("gpu.md")],
)
def test_the_commands_of_a_released_page_succeed_on_small_models(pages, run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recordings()
    Path("prompts.txt").write_text("Name a fruit.\nName a river.\n")
    Path("reviews.csv").write_text("id,text\n1,Good.\n2,Bad.\n")
    # A random model's reply needs a likely end.
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, *range(2, 301, 9)])
    models = {"HuggingFaceTB/": folder, "gpt2": folder, "openai/whisper": TINY}
    models = dict.fromkeys((".gguf", "-GGUF"), write_quantized(tmp_path / "model.gguf")) | models
    released = list(commands(*pages.split()))
    assert released
    for arguments, stdin in released:
        command, *rest = (next((new for old, new in models.items() if old in each), each) for each in arguments)
        if command == "serve":
            with serving(*rest) as server:
                assert server.fetch("/v1/completions", {"prompt": "a"})[0] == 200
        else:
            result = run(command, *rest, stdin=stdin)
            assert result.code == 0, (arguments, result.err)
