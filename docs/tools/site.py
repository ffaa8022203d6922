"""MkDocs hooks that bring the README and the examples into the site, so that the pages' links work in both places."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
_LINK_TO_EXAMPLE = re.compile(r"\]\((?:\.\./)?(examples/\w+)\.(py|yaml)\)")


def on_files(files, config):
    readme = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for path in sorted((ROOT / "examples").iterdir()):
        if path.suffix in (".py", ".yaml"):
            page = f"# {path.name}\n\n```{path.suffix[1:]}\n{path.read_text('utf-8')}```\n"
            files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
        elif path.suffix == ".ipynb":
            files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return _LINK_TO_EXAMPLE.sub(r"](\1.md)", markdown).replace("](../examples/", "](examples/")
