"""Drafters propose a sequence's next tokens. A draft token is kept only if the target samples it too."""
