"""Measures on this machine how each type of weights is best multiplied. Only speed depends on anything here."""
