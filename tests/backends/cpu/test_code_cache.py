import pytest

from sametoken.backends.cpu import code_cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMETOKEN_CACHE_DIR", str(tmp_path))
    code_cache._say_once.cache_clear()


def get(code, toolchain="cpu"):
    return code_cache.cached_code("kernel", toolchain, lambda: code)


def test_the_first_run_says_that_it_compiles_and_later_ones_do_not_compile(caplog):
    assert get(b"first") == b"first"
    assert "compiling" in caplog.text
    assert get(b"second") == b"first"
    assert get(b"second", "another cpu") == b"second"


def test_damaged_code_is_compiled_again(tmp_path):
    get(b"first")
    (path,) = tmp_path.rglob("kernel")
    path.write_bytes(path.read_bytes()[:-1])
    assert get(b"second") == b"second"


def test_an_edit_to_any_kernel_source_discards_the_code(tmp_path, monkeypatch):
    source = tmp_path / "backends" / "cpu" / "simd" / "vectors.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "backends" / "cpu" / "code_cache.py"))
    for text in (b"old", b"new"):
        source.write_bytes(text)
        code_cache._version.cache_clear()
        assert get(text) == text
    code_cache._version.cache_clear()


def test_an_unwritable_cache_is_reported_and_does_no_harm(tmp_path, caplog):
    (tmp_path / "kernels").write_text("a file where the folder should be")
    assert get(b"code") == b"code"
    assert "SAMETOKEN_CACHE_DIR" in caplog.text
