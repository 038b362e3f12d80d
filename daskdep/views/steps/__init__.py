"""The preprocessing steps of a `View`: their arguments, their fitting, and their application."""
