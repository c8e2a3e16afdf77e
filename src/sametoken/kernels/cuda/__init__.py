"""The GPU's schedules for products and attention."""
