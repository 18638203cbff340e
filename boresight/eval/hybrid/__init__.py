"""The hybrid model's experiments, from section V-C of its paper."""
