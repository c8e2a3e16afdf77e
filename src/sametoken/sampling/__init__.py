"""What one sequence asks of the sampling kernels: its settings, its noise and its logits processors."""
