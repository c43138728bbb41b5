"""The model's specification: responses, terms, priors and the likelihood."""
