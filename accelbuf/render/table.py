"""One table, shown as text in a terminal and as HTML in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_ROWS = 40
_WIDEST = 72
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # CSS classes that stop MathJax reading `$` in a name

# Colours are inherited or translucent, so that the table suits light and dark themes alike.
_RULE = "border-bottom:1px solid rgba(128,128,128,.35)"
_TABLE = "border-collapse:collapse;margin:4px 0;color:inherit"
_CELL = "padding:2px 10px;background:transparent;color:inherit"
_BAR = "display:inline-block;height:.7em;background:rgba(66,133,244,.75)"


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str] = ()  # a name that starts with ">" is aligned right
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    shares: Sequence[float] = ()  # from 0 to 1 for each row, drawn as a bar in HTML
    total_rows: int = 0  # the full count of rows, if `rows` holds only some
    lead: Sequence[str] = ()  # lines above the title

    def text(self) -> str:
        lines = [_printable(line, None) for line in (*self.lead, self.title)]
        if self.rows:
            names = [column.lstrip(">") for column in self.columns]
            grid = [names, *([_printable(cell, _WIDEST) for cell in row] for row in self._shown())]
            widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
            for row in grid:
                cells = zip(row, widths, self.columns, strict=True)
                padded = [c.rjust(w) if name[:1] == ">" else c.ljust(w) for c, w, name in cells]
                lines.append("  " + "  ".join(padded).rstrip())
        return "\n".join([*lines, *(_printable(note, None) for note in self._notes())])

    def html(self) -> str:
        def cells(tag: str, row: Sequence[str], style: str) -> str:
            return "".join(
                f'<{tag} style="{_CELL};{style};text-align:{side}">{_escape(cell, _WIDEST)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )

        sides = ["right" if name[:1] == ">" else "left" for name in self.columns]
        parts = [f"<div>{_escape(line, None)}</div>" for line in self.lead]
        parts.append(f"<div><b>{_escape(self.title, None)}</b></div>")
        if self.rows:
            head = cells("th", [column.lstrip(">") for column in self.columns], _RULE)
            body = [cells("td", row, "white-space:pre") for row in self._shown()]
            for at, share in enumerate(self.shares[: len(body)]):
                bar = f'<span style="{_BAR};width:{max(1, round(120 * share))}px"></span>'
                body[at] += f'<td style="{_CELL};text-align:left">{bar}</td>'
            lines = "".join(
                f'<tr style="background:transparent">{row}</tr>' for row in [head, *body]
            )
            parts.append(f'<table style="{_TABLE}">{lines}</table>')
        parts += [f'<div style="opacity:.8">{_escape(note, None)}</div>' for note in self._notes()]
        return f'<div class="{_NO_MATH}" style="font-size:13px">{"".join(parts)}</div>'

    def _shown(self) -> Sequence[Sequence[str]]:
        return self.rows[:_MOST_ROWS]

    def _notes(self) -> list[str]:
        hidden = max(self.total_rows, len(self.rows)) - len(self._shown())
        return [*([f"... and {hidden:,} more rows"] if hidden else []), *self.notes]


class Tabular:
    """Gives a class with a `_table` its text and HTML forms."""

    __slots__ = ()

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _printable(text: str, width: int | None) -> str:
    """Shortens text to `width`, and escapes control characters, which could move the cursor."""
    if width and len(text) > width:
        text = f"{text[: width // 2 - 2]}...{text[-(width // 2 - 1) :]}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escape(text: str, width: int | None) -> str:
    return html.escape(_printable(text, width))
