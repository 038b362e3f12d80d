"""The stages of independent component analysis (Smola 2008, part 1).

An unmixing matrix has shape (sources, channels + 1): its last column is an intercept.
"""
