"""The environment variable `GRADCOMP_CONFIG`."""

import os
from typing import Any

import yaml

from gradcomp_lightning.settings import match_keys

VARIABLE = "GRADCOMP_CONFIG"
SECTIONS = COMPRESSION, PROCESSING = "gradient_compression", "gradient_processing"


def read_environment() -> dict[str, Any]:
    """The sections that the variable sets. It holds a spec string, or a YAML or JSON mapping in braces.

    The mapping is of the compression settings, or of the sections as they stand in a config file.
    """
    text = os.environ.get(VARIABLE, "").strip()
    if not text.startswith("{"):
        return {COMPRESSION: text} if text else {}
    try:
        data = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{VARIABLE} starts with a brace, but is not a YAML or JSON mapping: {error}") from None
    if any(str(key).lower().startswith("gradient") for key in data):
        return match_keys(data, SECTIONS, f"{VARIABLE} section")
    return {COMPRESSION: data}
