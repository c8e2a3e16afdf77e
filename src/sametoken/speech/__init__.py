"""Whisper's way from a recording to a transcript, as a series of ordinary requests to the engine."""
