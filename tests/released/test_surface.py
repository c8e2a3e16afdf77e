"""A program that was written against `d9a106c` still finds every name that it used. Names may be added."""

import pytest

from tests.released.observations import commands, public_names, recorded, server_surface
from tests.support.server import serving


def test_every_public_name_is_there_with_its_bases():
    released, now = recorded("python.json"), public_names()
    assert set(released["attributes"]) <= set(now["attributes"])
    assert all(set(bases) <= set(now["bases"][name]) for name, bases in released["bases"].items())


def test_every_command_line_that_was_valid_still_is():
    now = commands()
    for name, released in recorded("commands.json").items():
        assert now[name]["arguments"] == released["arguments"], name
        for flag, shape in released["flags"].items():
            assert now[name]["flags"][flag] | {"default": None} == shape | {"default": None}, (name, flag)
        assert not any(shape["required"] for flag, shape in now[name]["flags"].items() if flag not in released["flags"])


@pytest.mark.parametrize("kind", ["text", "speech"])
def test_the_server_has_every_route_field_and_metric(checkpoint, whisper, kind):
    with serving(checkpoint("llama") if kind == "text" else whisper()) as server:
        if kind == "text":
            assert server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 1, "ignore_eos": True})[0] == 200
        now = server_surface(server)
    for part, released in recorded("server.json")[kind].items():
        assert set(released) <= set(now[part])
