"""The inference engine: from a posterior and the data to estimates of any moments."""
