"""Study designs: their strata, contrasts, moments, assumptions and display names."""
