"""What mkdocs needs to show pages written for GitHub, and docstrings written for `help()`."""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Puts the top-level pages beside those of docs/. The README becomes the home page."""
    for page in sorted(ROOT.glob("*.md")):
        files.append(File.generated(config, page.name, abs_src_path=str(page)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Rewrites links between the two folders, which on the site are one."""
    return markdown.replace("](docs/", "](").replace("](../", "](")


class FenceExamples(griffe.Extension):
    """Marks each `>>>` example of a docstring as code. Markdown would read it as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^( *)>>> .*(\n.+)*", r"\1```pycon\n\g<0>\n\1```", obj.docstring.value, flags=re.M
            )
