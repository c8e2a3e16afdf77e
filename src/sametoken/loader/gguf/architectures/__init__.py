"""Undoes what llama.cpp's converter did to each architecture's config and tensors."""

from ...config import Config
from ...tensors import Tensors
from ..container import GgufFile


def convert(file: GgufFile) -> tuple[Config, Tensors]:
    """The config and the tensors that a family builds from. No matrix is read yet."""
    file.metadata.refuse(f"the architecture {file.metadata.text('general.architecture')!r} is not supported")
