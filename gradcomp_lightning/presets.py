"""Names that stand for spec strings."""

PRESETS = {
    "default": "powersgd:bits=4",
}
