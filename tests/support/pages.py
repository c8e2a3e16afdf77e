"""Runs the programs in a page of the docs."""

import contextlib
import re
import sys

from sametoken.entrypoints.batch.cluster import start_local_ray
from tests.support.engines import SMOL
from tests.support.server import serving
from tests.support.whisper import speak, write_audio


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_recordings():
    write_audio("talk.wav", speak("Good morning to you all."))
    write_audio("interview.mp3", speak("Thank you for coming."), "mp3")


def run_python(page):
    """Its blocks are one program, which runs in the working directory, with the server or cluster that it expects."""
    program = "\n".join(code_blocks(page, "python"))
    assert "assert" in program
    write_recordings()
    with contextlib.ExitStack() as stack:
        if ":8000" in program:
            server = stack.enter_context(serving(SMOL, "--served-model-name", "smol"))
            program = program.replace(":8000", f":{server.port}")
        if "import ray" in program:
            start_local_ray(2)
            stack.callback(sys.modules["ray"].shutdown)
        exec(program, {})
