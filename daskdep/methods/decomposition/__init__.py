"""Independent component analysis and kernel feature extraction."""
