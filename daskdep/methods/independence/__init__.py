"""Independence tests, pairwise dependence and feature selection."""
