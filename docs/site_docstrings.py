"""For mkdocstrings: it shows doctests as code only under "Examples:", and our docstrings also say "Example:"."""

import re

import griffe


class SingleExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
