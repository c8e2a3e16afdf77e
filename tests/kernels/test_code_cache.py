import errno
import os

import pytest

from sametoken.kernels import code_cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMETOKEN_CACHE_DIR", str(tmp_path))
    code_cache.say_once.cache_clear()


def test_an_entry_is_read_back_only_with_the_same_cpu_and_compiler(monkeypatch):
    assert code_cache.read("kernel") is None
    code_cache.write("kernel", b"code")
    assert code_cache.read("kernel") == b"code"
    monkeypatch.setattr(code_cache, "TOOLCHAIN", "another cpu")
    assert code_cache.read("kernel") is None


def test_a_damaged_entry_is_missing_until_it_is_written_again(tmp_path):
    code_cache.write("kernel", b"first")
    (path,) = tmp_path.rglob("kernel")
    path.write_bytes(path.read_bytes()[:-1])
    assert code_cache.read("kernel") is None
    code_cache.write("kernel", b"second")
    assert code_cache.read("kernel") == b"second"


def test_an_entry_under_another_name_is_missing():
    code_cache.write("kernel", b"code")
    (code_cache.folder() / "kernel").rename(code_cache.folder() / "other")
    assert code_cache.read("other") is None


def test_an_edit_to_any_kernel_source_discards_the_code(tmp_path, monkeypatch):
    source = tmp_path / "kernels" / "language" / "vectors.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "kernels" / "code_cache.py"))
    for text in (b"old", b"new"):
        source.write_bytes(text)
        code_cache._version.cache_clear()
        assert code_cache.read("kernel") is None
        code_cache.write("kernel", text)
    code_cache._version.cache_clear()


def test_an_unwritable_cache_is_reported_and_does_no_harm(tmp_path, caplog):
    (tmp_path / "kernels").write_text("a file where the folder should be")
    code_cache.write("kernel", b"code")
    assert "SAMETOKEN_CACHE_DIR" in caplog.text


def test_a_full_disk_is_reported_and_keeps_no_part_of_the_entry(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    code_cache.write("kernel", b"code")
    assert os.strerror(errno.ENOSPC) in caplog.text
    assert list(code_cache.folder().iterdir()) == []
