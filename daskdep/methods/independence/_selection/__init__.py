"""Feature selection by HSIC (slides, part 2)."""
