"""The op graph that models are traced into, and the hardware that runs it."""
