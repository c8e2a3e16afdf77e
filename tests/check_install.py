"""Installs a wheel, then the last commit by git URL, without torch, and runs the command outside the checkout."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    venv.create(folder, with_pip=True)
    pip = (folder / "bin" / "python", "-m", "pip")
    run(*pip, "wheel", "--no-deps", ROOT, cwd=folder)
    for source in (next(folder.glob("sametoken-*.whl")), f"git+{ROOT.as_uri()}"):
        run(*pip, "install", source, cwd=folder)
        installed = {line.split()[0] for line in run(*pip, "list", cwd=folder).splitlines()}
        assert not installed & {"torch", "transformers"}
        command = ("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?")
        answer = run(folder / "bin" / "sametoken", *command, "--max-tokens", "12", cwd=folder)
        assert "Paris" in answer, answer
        run(*pip, "uninstall", "--yes", "sametoken", cwd=folder)
        print(f"installed and ran: {Path(source).name}")
