"""Networks, baselines, training and the model store."""
