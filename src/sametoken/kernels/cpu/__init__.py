"""The CPU's schedules for products and attention, its packing of weights, and the loops of its threads."""
