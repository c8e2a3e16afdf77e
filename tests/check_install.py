"""Installs sametoken as users do, with the newest dependencies, and runs it outside the checkout.

A wheel goes into the newest Python on the machine, and the last commit by git URL into this one.
Text needs no torch. The voice detector's package asks for it, and transcribing must work once it is removed again.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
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


def check(python, is_wheel):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(python, "-m", "venv", folder, cwd=folder)
        pip, command = (folder / "bin" / "python", "-m", "pip"), folder / "bin" / "sametoken"
        if is_wheel:
            run(*pip, "wheel", "--no-deps", ROOT, cwd=folder)
        source = f"{next(folder.glob('sametoken-*.whl'))}[server]" if is_wheel else f"git+{ROOT.as_uri()}"
        run(*pip, "install", "--no-compile", source, cwd=folder)
        installed = {line.split()[0] for line in run(*pip, "list", cwd=folder).splitlines()}
        assert not installed & {"torch", "transformers"}
        answers = [run(command, "generate", MODEL, QUESTION, "--max-tokens", "12", cwd=folder)]
        if is_wheel:
            answers.append(ask_server(command, folder))
            run(*pip, "install", "--no-compile", source.replace("[server]", "[audio,vad]"), cwd=folder)
            run(*pip, "uninstall", "--yes", "torch", cwd=folder)
            run("espeak-ng", "-s", "140", "-w", "speech.wav", "The capital of France is Paris.", cwd=folder)
            answers.append(
                run(command, "transcribe", "openai/whisper-tiny", "speech.wav", "--language", "en", cwd=folder)
            )
        assert all("paris" in answer.lower() for answer in answers), answers
        print(f"installed and ran: {Path(source).name} on {run(python, '--version', cwd=folder).strip()}")


with ThreadPoolExecutor() as pool:
    list(pool.map(check, (newest_python(), sys.executable), (True, False)))
