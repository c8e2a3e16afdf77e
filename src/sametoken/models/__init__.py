"""Models, composed of shared layer modules by one short file for each family."""
