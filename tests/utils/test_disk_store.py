import errno
import os
import shutil
import stat
import sys
from unittest import mock

import numpy as np
import pytest

from sametoken.utils import disk_entry, disk_store
from sametoken.utils.disk_entry import Entry
from sametoken.utils.disk_store import DiskStore
from tests.support.disk import entries, flip

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs owners and modes")


def entry(*sizes, description=None):
    return Entry([np.random.default_rng(size).integers(256, size=size, dtype=np.uint8) for size in sizes], description)


def contents(found):
    return found and ([array.tobytes() for array in found.arrays], found.description)


@pytest.fixture
def store(tmp_path):
    return DiskStore(tmp_path, 100_000)


@pytest.mark.parametrize("sizes", [(), (0, 1, 63, 64, 65), (128, 128), (1000, 5, 300)], ids=str)
def test_arrays_come_back_aligned_read_only_and_with_room_after_them(store, monkeypatch, sizes):
    monkeypatch.setattr(disk_entry, "_CHUNK_BYTES", 128)
    assert store.write(b"key", written := entry(*sizes, description={"a": [1]}))
    mapped = store.map(b"key")
    assert contents(mapped) == contents(store.read(b"key")) == contents(written)
    for array in filter(len, mapped.arrays):
        whole = np.frombuffer(array.base, np.uint8)
        assert (array.ctypes.data % 64, array.flags.writeable) == (0, False)
        assert array.ctypes.data + len(array) + 64 <= whole.ctypes.data + len(whole)


def test_an_entry_with_any_byte_flipped_or_cut_anywhere_is_deleted(store, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_entry, "_CHUNK_BYTES", 128)
    store.write(b"key", entry(70, 3, description="text"))
    (path,) = entries(tmp_path)
    for index in range(path.stat().st_size):
        for damage, read in ((flip, store.map), (os.truncate, store.map), (os.truncate, store.read)):
            store.write(b"key", entry(70, 3, description="text"))
            damage(path, index)
            assert (read(b"key"), path.exists()) == (None, False)


def test_an_entry_is_not_taken_for_another_or_by_other_code(store, tmp_path):
    store.write(b"small", entry(1))
    store.write(b"large", entry(100))
    with mock.patch.object(disk_store, "_source_digest", return_value=b"another release"):
        assert store.read(b"small") is None
    os.replace(*entries(tmp_path))
    assert store.read(b"large") is None


def test_the_least_recently_used_entries_are_evicted_and_other_files_stay(store, tmp_path):
    store.write(b"used", entry(9000))
    (other := store.folder / "notes.txt").write_text("mine")
    os.utime(other, (0, 0))
    for number in range(30):
        store.write(b"%d" % number, entry(9000))
        store.touch(b"used")
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= 100_000
    assert [number for number in range(30) if b"%d" % number in store] == list(range(21, 30))
    assert b"used" in store
    assert other.exists()


@posix
def test_a_mapped_entry_is_evicted_only_by_others_and_stays_readable(store, tmp_path):
    store.write(b"weights", entry(50_000))
    mapped = store.map(b"weights")
    for writer, is_kept in ((store, True), (DiskStore(tmp_path, 100_000), False)):
        for number in range(20):
            writer.write(b"%d" % number, entry(9000))
        assert (b"weights" in store) == is_kept
    assert contents(mapped) == contents(entry(50_000))


def test_the_folder_is_not_listed_for_each_write(tmp_path):
    store = DiskStore(tmp_path, 10**6)
    with mock.patch("os.scandir", side_effect=os.scandir) as scan:
        for number in range(200):
            store.write(b"%d" % number, entry(100))
    assert scan.call_count <= 2


def test_an_entry_that_is_too_large_evicts_nothing_and_names_the_option(store, caplog):
    store.write(b"small", entry(10))
    assert not store.write(b"large", entry(100_000))
    assert b"small" in store
    assert "disk_cache_gb is 0.0001" in caplog.text


@pytest.mark.parametrize(("step", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_a_failing_disk_gives_one_notice_leaves_nothing_and_is_still_read(store, tmp_path, caplog, step, code):
    store.write(b"old", entry(10))
    error = OSError(code, os.strerror(code))
    with mock.patch(step, side_effect=error), mock.patch("os.utime", side_effect=error):
        assert [store.write(key, entry(10)) for key in (b"a", b"b")] == [False, False]
        assert contents(store.map(b"old")) == contents(entry(10))
    assert [os.strerror(code) in message for message in caplog.messages] == [True]
    assert len(entries(tmp_path)) == 1
    assert store.write(b"a", entry(10))


def test_the_cache_does_not_fill_the_disk(store, tmp_path):
    def usage(_):
        used = sum(path.stat().st_size for path in entries(tmp_path))
        return mock.Mock(total=60_000, free=60_000 - used)

    with mock.patch.object(shutil, "disk_usage", usage):
        assert all(store.write(b"%d" % number, entry(9700)) for number in range(9))
    assert len(entries(tmp_path)) == 5


@posix
def test_only_the_owner_has_access_whatever_the_umask(store, tmp_path):
    old = os.umask(0)
    try:
        store.write(b"key", entry(10))
    finally:
        os.umask(old)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.folder, *entries(tmp_path))] == [0o700, 0o600]


@posix
@pytest.mark.parametrize("which", ["folder", "entry"])
def test_what_others_could_write_is_not_trusted_and_is_made_private_again(store, tmp_path, which):
    store.write(b"key", entry(10))
    (store.folder if which == "folder" else entries(tmp_path)[0]).chmod(0o770)
    assert store.read(b"key") is None
    assert store.write(b"key", entry(10))
    assert store.read(b"key")


@posix
@pytest.mark.parametrize("fault", ["another's", "a link"])
def test_a_folder_that_is_not_the_users_own_is_left_alone(store, tmp_path, monkeypatch, caplog, fault):
    store.write(b"key", entry(10))
    if fault == "a link":
        store.folder.symlink_to(store.folder.rename(tmp_path / "elsewhere"))
    else:
        monkeypatch.setattr(disk_store, "_USER", os.geteuid() + 1)
    assert (store.read(b"key"), store.write(b"new", entry(10))) == (None, False)
    assert len(os.listdir(store.folder)) == 1
    assert "other users" in caplog.text
