"""Job specs, submission, preflight checks, the driver, status and clusters."""
