"""A hook for mkdocs: the README is the site's first page, and links out of docs/ become text."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = Path(config.config_file_path).with_name("README.md").read_text(encoding="utf-8")
    from_docs = re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=from_docs))


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\[([^]]*)\]\(\.\./[^)]*\)", r"\1", markdown)
