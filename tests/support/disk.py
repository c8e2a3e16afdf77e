"""Ways to look into a disk cache."""

import contextlib
from unittest import mock

from sametoken.models.loaded_model import LoadedModel


def entries(root):
    """The largest comes last."""
    return sorted(root.glob("disk-cache-*/*"), key=lambda path: (path.stat().st_size, path))


def flip(path, index):
    with path.open("r+b") as file:
        file.seek(index)
        byte = file.read(1)[0]
        file.seek(index)
        file.write(bytes([byte ^ 0x10]))


@contextlib.contextmanager
def tensor_reads():
    """A mock that is called for each weight that is read from a model's files."""
    with mock.patch.object(LoadedModel, "_read", autospec=True, side_effect=LoadedModel._read) as read:
        yield read
