"""From a model and its data to posterior draws: packing, chains, and prediction from the draws."""
