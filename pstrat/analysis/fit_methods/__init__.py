"""The methods of `Fit`, by topic. Each class derives from `FitState` alone, and only delegates."""
