"""Sequences, the pages that cache them, and the runner that computes them: one runner for each model."""
