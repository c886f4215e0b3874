"""Writes paragraphs and tables as Markdown. Nothing in them is read as markup."""

import re
from collections.abc import Iterable

from memtwin.text import Block, Table

# An underscore inside a word is plain text already, and module paths are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")


def document(title: str, blocks: Iterable[Block]) -> str:
    parts = [_escaped(block) if isinstance(block, str) else _table(block) for block in blocks]
    return "\n\n".join([f"# {_escaped(title)}", *parts]) + "\n"


def _table(table: Table) -> str:
    headings = list(table.rows[0])
    lines = [
        _line(map(_escaped, headings)),
        _line("---" if heading in table.left else "--:" for heading in headings),
        *(_line(map(_escaped, row.values())) for row in table.rows),
    ]
    return "\n\n".join(filter(None, [f"## {_escaped(table.title)}", _escaped(table.note), "\n".join(lines)]))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
