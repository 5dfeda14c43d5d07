"""A hook for mkdocs: it adds the README and the changelog, and links out of docs/ become text."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, page in _PAGES.items():
        text = Path(config.config_file_path).with_name(name).read_text(encoding="utf-8")
        from_docs = re.sub(r"\]\((?!https?:|#)", "](../", text).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=from_docs))


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    return re.sub(r"\[([^]]*)\]\(\.\./[^)]*\)", r"\1", markdown)
