"""HTML tables for notebooks. All text is escaped here."""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LEFT = "text-align:left;"


class Cell(NamedTuple):
    """A cell's text, any CSS that it needs, and how many columns it spans. It is right-aligned by default."""

    text: str
    style: str = ""
    span: int = 1
    is_heading: bool = False


def table(rows: Iterable[Sequence[Cell]], *, scrolls: bool = False) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    markup = f'<table style="border-collapse:collapse">{body}</table>'
    return f'<div style="max-height:32em;overflow:auto;margin-top:1em">{markup}</div>' if scrolls else markup


def paragraph(text: str, tag: str) -> str:
    return f"<p><{tag}>{html.escape(text)}</{tag}></p>"


def block(*parts: str) -> str:
    """Joins tables and paragraphs. The classes keep Jupyter from reading dollar signs in a name as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _cell(cell: Cell) -> str:
    tag, style = "th" if cell.is_heading else "td", f"padding:2px 10px;text-align:right;{cell.style}"
    return f'<{tag} colspan="{cell.span}" style="{style}">{html.escape(cell.text)}</{tag}>'
