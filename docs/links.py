"""A hook for MkDocs. The pages link to files of the repository, such as examples, and the site gets each as a page."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<=\]\()\.\./[^)#]*(?:#[^)]*)?(?=\))")


def outside(page: Path, link: str) -> Path | None:
    """Return where a link leads in the repository, unless that is among the pages."""
    target = (page.parent / link.partition("#")[0]).resolve()
    return None if target.is_relative_to(DOCS) else target.relative_to(DOCS.parent)


def on_files(files, config):
    targets = {outside(page, link) for page in DOCS.rglob("*.md") for link in LINK.findall(page.read_text())}
    for target in targets - {None}:
        path = DOCS.parent / target
        shown = sorted(file for file in path.iterdir() if file.suffix in (".py", ".yml")) if path.is_dir() else [path]
        parts = [
            f"# {file.relative_to(DOCS.parent)}\n\n````{file.suffix[1:]}\n{file.read_text()}````\n" for file in shown
        ]
        text = "\n".join(parts) or f"# {target}\n\nThis is a folder of the repository."
        files.append(File.generated(config, f"files/{target}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, page, **_):
    def into_the_site(link: re.Match) -> str:
        target = outside(source, link[0])
        return link[0] if target is None else os.path.relpath(DOCS / f"files/{target}.md", source.parent)

    source = DOCS / page.file.src_uri
    return markdown if page.file.generated_by else LINK.sub(into_the_site, markdown)
