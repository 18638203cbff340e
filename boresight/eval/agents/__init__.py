"""The agents' evaluation, from section V-B of the first paper."""
