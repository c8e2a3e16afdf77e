"""Checks our tokenizers against llama.cpp's test vectors, which the project does not hold.

python -m tests.gguf_vocabularies path/to/llama.cpp/models
"""

import argparse
import sys
from pathlib import Path

from sametoken.errors import ModelError
from sametoken.loader.checkpoint import Checkpoint
from sametoken.loader.config import Config
from sametoken.loader.gguf.container import GgufFile
from sametoken.loader.gguf.vocabulary import TokenizerFiles
from sametoken.text.processor import TextProcessor

SEPARATOR = "\n__ggml_vocab_test__\n"
OTHER_FAMILIES = {"bert-bge", "command-r", "falcon"}


class VocabularyCheckpoint(Checkpoint):
    """A GGUF file that need hold nothing but its tokenizer."""

    def __init__(self, path):
        self.name, self.location, self.metadata = str(path), path, GgufFile(path).metadata
        self.config, self.files = Config({}, self.name), TokenizerFiles(self.metadata)

    def read_json(self, name):
        read = {"tokenizer_config.json": self.files.settings, "generation_config.json": self.files.generation_config}
        return Config(read[name]() if name in read else {}, self.name)

    def tokenizer_definition(self):
        return self.files.definition()

    def open_tensors(self):
        raise NotImplementedError


def load(path):
    checkpoint = VocabularyCheckpoint(path)
    return TextProcessor(checkpoint, len(checkpoint.metadata.items("tokenizer.ggml.tokens")))


def check(name, path):
    """Whether all of a file's vectors match. Only the tokenizers of families that we do not run may be refused."""
    try:
        tokenizer = load(path).tokenizer
    except ModelError as error:
        print(f"{name}: refused: {str(error).removeprefix(f'{path}: ').partition('. These')[0]}")
        return name in OTHER_FAMILIES
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    num_matched = 0
    for text, ids in zip(texts, expected, strict=True):
        if (ours := tokenizer.encode(text, add_special_tokens=False)) == ids:
            num_matched += 1
        else:
            print(f"  {text!a}\n    expected {ids}\n    got      {ours}")
    print(f"{name}: {num_matched} of {len(texts)}")
    return num_matched == len(texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="llama.cpp's folder of ggml-vocab-*.gguf files")
    paths = [each.with_suffix("") for each in sorted(parser.parse_args().models.glob("ggml-vocab-*.gguf.inp"))]
    if not paths:
        parser.error("the folder has no ggml-vocab-*.gguf.inp")
    results = [check(path.stem.removeprefix("ggml-vocab-"), path) for path in paths]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
