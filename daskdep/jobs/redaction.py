"""Removes credentials from errors and logs."""

import os
import re

MIN_SECRET_LENGTH = 6
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)


def redact_secrets(text: str) -> str:
    """Replace the values of secret environment variables, which stores may quote in errors."""
    for name, value in os.environ.items():
        if len(value) >= MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return text
