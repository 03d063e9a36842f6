"""For mkdocstrings: gives two headings of our docstrings the names that its parser needs."""

import re

import griffe


class Headings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        renamed = {"Example": "Examples"}  # Only then is a doctest shown as code.
        if obj.is_class and "NamedTuple" in map(str, obj.bases):  # The parser knows no signature for these.
            renamed["Args"] = "Attributes"
        for old, new in renamed.items() if obj.docstring else ():
            obj.docstring.value = re.sub(rf"^{old}:$", f"{new}:", obj.docstring.value, flags=re.MULTILINE)
