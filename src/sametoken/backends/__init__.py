"""The operations that models are written in, and the hardware that runs them."""
