"""From files and arrays to a stream of 16 kHz samples."""
