"""Installs sametoken as users do, with the newest dependencies, and runs it outside the checkout.

With `wheel`, a wheel goes into the newest Python on the machine. With `git`, the last commit into this one.
Text needs no torch. The voice detector's package asks for it, and transcribing must work once it is removed again.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
_VERSION = "import sys, ensurepip; print(*sys.version_info[:3], sys.version_info[3] == 'final')"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def newest_python():
    """Of those on the path, and those that pyenv and uv keep."""
    folders = [
        *map(Path, os.get_exec_path()),
        *Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/*/bin"),
    ]
    folders += Path.home().glob(".local/share/uv/python/cpython-*/bin")
    found = {sys.version_info[:3]: sys.executable}
    for path in (path for folder in folders for path in folder.glob("python3.[1-9][0-9]")):
        *numbers, is_final = subprocess.run([path, "-c", _VERSION], capture_output=True, text=True).stdout.split() or [
            ""
        ]
        if is_final == "True":
            found[tuple(map(int, numbers))] = path
    return found[max(found)]


def ask_server(command, folder):
    with subprocess.Popen(
        [command, "serve", MODEL, "--port", "0"], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
            body["json_schema"] = {"enum": ["Paris"]}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"{url}/chat/completions", json.dumps(body).encode()).read().decode()
        finally:
            server.terminate()


def install(python, source, folder):
    run(python, "-m", "venv", folder, cwd=folder)
    pip(folder, "install", "--no-compile", source)
    assert not {line.split()[0] for line in pip(folder, "list").splitlines()} & {"torch", "transformers"}
    command = folder / "bin" / "sametoken"
    assert "Paris" in run(command, "generate", MODEL, QUESTION, "--max-tokens", "12", cwd=folder)
    return command


def pip(folder, *arguments):
    return run(folder / "bin" / "python", "-m", "pip", *arguments, cwd=folder)


def check_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    command = install(newest_python(), f"{next(folder.glob('sametoken-*.whl'))}[server]", folder)
    assert "Paris" in ask_server(command, folder)


def check_git(folder):
    command = install(sys.executable, f"git+{ROOT.as_uri()}", folder)
    pip(folder, "install", "--no-compile", f"{ROOT}[audio,vad]")
    pip(folder, "uninstall", "--yes", "torch")
    run("espeak-ng", "-s", "140", "-w", "speech.wav", "The capital of France is Paris.", cwd=folder)
    heard = run(command, "transcribe", "openai/whisper-tiny", "speech.wav", "--language", "en", cwd=folder)
    assert "paris" in heard.lower(), heard


with tempfile.TemporaryDirectory() as name:
    {"wheel": check_wheel, "git": check_git}[sys.argv[1]](Path(name))
    print(f"installed from {sys.argv[1]} and ran, on {run(Path(name) / 'bin/python', '--version', cwd=name).strip()}")
