"""One decoder, and the families of checkpoints that it runs."""
