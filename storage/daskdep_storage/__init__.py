"""Input readers, result stores, job records and checkpoints. This package knows no method."""
