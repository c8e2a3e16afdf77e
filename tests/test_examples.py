import re
import runpy
from pathlib import Path

import pytest

from tests.support.whisper import speak, write_audio

ROOT = Path(__file__).parent.parent
# The demo needs a larger model than CI should download; `make demo` runs it.
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem != "demo")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_assertions_and_prints_its_result(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/transformers.md", "docs/transcription.md"])
def test_the_python_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio("talk.wav", speak("Good morning to you all."))
    write_audio("interview.mp3", speak("Thank you for coming."), "mp3")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert any("assert" in block for block in blocks)
    exec("\n".join(blocks), {})
