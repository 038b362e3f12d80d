"""The methods, one to a file, by family."""
