"""For MkDocs: the README becomes the front page, and each source file that the manual links to becomes a page."""

import pathlib
import re

from mkdocs.structure.files import File, InclusionLevel

ROOT = pathlib.Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files, config):
    readme = re.sub(r"\]\((?!http|#)", "](../", (ROOT / "README.md").read_text()).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name in {name for page in files.documentation_pages() for name in OUTSIDE.findall(page.content_string)}:
        path = ROOT / name
        content = f"# `{name}`\n\n````{path.suffix[1:].replace('ipynb', 'json')}\n{path.read_text()}````"
        files.append(File.generated(config, f"source/{name}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(r"](source/\1.md", markdown)
