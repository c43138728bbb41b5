"""The result types of every estimator: `Estimate`, `Bounds` and `Table`."""
