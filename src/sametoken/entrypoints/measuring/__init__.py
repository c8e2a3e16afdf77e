"""Measurements on the user's machine: speed, and the guarantee."""
