"""A report as text and as HTML."""

import html
from collections.abc import Mapping
from typing import Any

Ranges = Mapping[str, Any]

_COLUMNS = ("largest", "flushed", "subnormal", "overflow")
_MAX_TEXT_ROWS = 40
_LEGEND = "Shares are of the non-zero values held in half precision; a dash means that all stay in float32."
_BAD, _DOUBTFUL = "rgba(213,60,40,.35)", "rgba(230,159,0,.35)"  # translucent, to suit light and dark themes


def _share(share: float) -> str:
    return "0" if share == 0 else "<0.1%" if share < 0.001 else f"{share:.1%}"


def _cells(values: Any) -> list[str]:
    if values is None:
        return [""] * len(_COLUMNS)
    shares = (values.flushed, values.subnormal, values.overflowed)
    largest = f"{values.largest:.0f}" if 100 <= values.largest < 1e7 else f"{values.largest:.3g}"
    return [largest, *("-" if values.dtype == "float32" else _share(share) for share in shares)]


def _name(path: str) -> str:
    return path or "(top level)"


def as_text(advice: str, facts: Mapping[str, str], forward: Ranges, backward: Ranges) -> str:
    def severity(path: str) -> tuple[float, float]:
        passes = [ranges[path] for ranges in (forward, backward) if path in ranges]
        return max(x.overflowed for x in passes), max(x.flushed + x.subnormal / 100 for x in passes)

    modules = list({**forward, **backward})
    shown = set(sorted(modules, key=severity, reverse=True)[:_MAX_TEXT_ROWS])
    names = {path: _name(path) if path.isprintable() else repr(path) for path in modules if path in shown}
    width = max(map(len, ["module", *names.values()]))

    def line(name: str, left: Any, right: Any) -> str:
        passes = (" ".join(cell.rjust(9) for cell in cells) for cells in (left, right))
        return " |".join([name.ljust(width), *passes]).rstrip()

    lines = [advice, "", *(f"{label + ':':18}{fact}" for label, fact in facts.items()), ""]
    lines += [f"{'':{width}} |{'forward':^39} |{'backward':^39}".rstrip(), line("module", _COLUMNS, _COLUMNS)]
    lines += [line(name, _cells(forward.get(path)), _cells(backward.get(path))) for path, name in names.items()]
    if len(modules) > len(shown):
        lines.append(f"... and {len(modules) - len(shown)} modules that fit better, in .forward and .backward")
    return "\n".join([*lines, "", _LEGEND])


def as_html(advice: str, facts: Mapping[str, str], forward: Ranges, backward: Ranges) -> str:
    def cell(text: str, style: str = "", tag: str = "td", span: int = 1) -> str:
        return f'<{tag} colspan="{span}" style="padding:2px 10px;text-align:right;{style}">{html.escape(text)}</{tag}>'

    left, divider = "text-align:left;", "border-left:1px solid #888;"

    def figures(values: Any) -> str:
        flushed, overflowed = (values.flushed >= 0.01, values.overflowed > 0) if values else (False, False)
        styles = (divider, f"background:{_DOUBTFUL}" * flushed, "", f"background:{_BAD}" * overflowed)
        return "".join(map(cell, _cells(values), styles))

    columns = "".join(cell(name, divider * (index == 0), "th") for index, name in enumerate(_COLUMNS))
    passes = "".join(cell(name, f"{divider}text-align:center", "th", 4) for name in ("forward", "backward"))
    rows = "".join(
        f"<tr>{cell(_name(path), left + 'font-family:monospace;white-space:nowrap')}"
        f"{figures(forward.get(path))}{figures(backward.get(path))}</tr>"
        for path in {**forward, **backward}
    )
    listed = "".join(f"<tr>{cell(label, left, 'th')}{cell(fact, left)}</tr>" for label, fact in facts.items())
    # The classes keep Jupyter from reading dollar signs in a name as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(advice)}</b></p><table>{listed}</table>'
        '<div style="max-height:32em;overflow:auto;margin-top:1em"><table style="border-collapse:collapse">'
        f"<thead><tr>{cell('', tag='th')}{passes}</tr><tr>{cell('module', left, 'th')}{columns * 2}</tr></thead>"
        f"<tbody>{rows}</tbody></table></div><p><small>{_LEGEND}</small></p></div>"
    )
