"""Tells a binary file's format by its first bytes, so that a refusal can name it."""

import re
from pathlib import Path

PARQUET = "Parquet"
_SIGNATURES = {
    rb"PAR1[\x00-\x1f]": PARQUET,
    rb"(?s)PK\x03\x04.*(xl/|opendocument\.spreadsheet)": "a spreadsheet (.xlsx or .ods)",
    rb"PK\x03\x04": "a ZIP archive or an Office document",
    rb"\xd0\xcf\x11\xe0": "an older Office document, such as .xls",
    rb"ARROW1\0|\xff\xff\xff\xff..\0\0": "an Arrow or Feather file",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x1f]": "an ORC file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"%PDF-[0-9]": "a PDF",
    rb"\x1f\x8b": "compressed with gzip",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}
BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".avro", ".orc", ".pkl", ".zip", ".gz", ".zst")


def binary_format(path: Path) -> str | None:
    """None for text too, and for a file that cannot be read, which its reader will say."""
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:
        return None
    return next((name for pattern, name in _SIGNATURES.items() if re.match(pattern, start)), None)
