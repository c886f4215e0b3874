"""The report of `memtwin diff`."""

from collections.abc import Iterator, Mapping, Sequence

from memtwin import text
from memtwin.text import Block, Table
from memtwin.validation.difference import Change, Difference, Side

_MOST_MODULES, _MOST_CASES = 12, 15


def difference_report(difference: Difference) -> Iterator[Block]:
    a, b, flags = difference.a, difference.b, difference.flags
    yield "\n".join([_about("A", a), _about("B", b), _peak(difference)])
    if len({a.fullest.stage, b.fullest.stage} - {None}) > 1:
        yield "The highest peak is on another pipeline stage, so the two sides below hold different modules."
    if flags is None:
        yield "A profile does not hold its flags, so they are not compared."
    else:
        yield _changes("flags", flags)
    yield _changes("versions", difference.versions)
    if not (a.fullest.at_peak and b.fullest.at_peak):
        yield "A recorded run has totals only, so the change cannot be divided."
    if kinds := difference.kinds:
        yield _figures("The change by kind of memory", "Kind", kinds)
    if modules := {" ".join(module).strip(): sides for module, sides in difference.modules.items()}:
        shown = dict(list(modules.items())[:_MOST_MODULES])
        if rest := [sides for name, sides in modules.items() if name not in shown]:
            shown[f"{len(rest)} others"] = sum(sides[0] for sides in rest), sum(sides[1] for sides in rest)
        note = "A module's share is approximate: state goes by its parameters, and activations by what it keeps."
        yield _figures("The change by module", "Module", shown)._replace(note=note)


def runs_report(differences: Sequence[Difference], only: Mapping[str, Sequence[str]]) -> Iterator[Block]:
    """Takes the largest change first."""
    changed = {each.b.name: (each.a.peak_bytes, each.b.peak_bytes) for each in differences if each.change_bytes}
    lines = [f"The peak changed in {len(changed)} of the {text.plural(len(differences), 'case')} that both runs have."]
    yield "\n".join([*lines, *(f"Only in {side}: {', '.join(names)}." for side, names in only.items() if names)])
    if changed:
        table = _figures("The change of the peak by case", "Case", dict(list(changed.items())[:_MOST_CASES]))
        yield table._replace(note="--json has all." if len(changed) > _MOST_CASES else "")
    yield "This is the case with the largest change. `A:CASE B:CASE` shows another."
    yield from difference_report(differences[0])


def _about(letter: str, side: Side) -> str:
    rank, evidence = side.fullest, side.profile.evidence
    place = f", in {rank.peak_at.phase}" if rank.peak_at else ""
    held = f", with {rank.micro_batches_in_flight:g} in flight" if rank.micro_batches_in_flight else ""
    return (
        f"{letter}: {side.name}, for {side.profile.gpu}. Its highest peak is on rank {rank.rank}{place}{held}. "
        + text.evidence(evidence)
    )


def _peak(difference: Difference) -> str:
    a, b, change = difference.a.peak_bytes, difference.b.peak_bytes, difference.change_bytes
    if not change:
        return f"The peak is {text.size(a)} in both."
    share = f", {change / a:+.2%}" if a else ""
    return f"The peak goes from {text.size(a)} to {text.size(b)}: {text.change(change)}{share}."


def _changes(what: str, changes: Sequence[Change]) -> Block:
    def cell(value: str | None) -> str:
        return "not set" if value is None else value or "set"

    rows = [{"": change.name, "A": cell(change.a), "B": cell(change.b)} for change in changes]
    return Table(f"The {what} that differ", rows, ["", "A", "B"]) if rows else f"The {what} are the same."


def _figures(title: str, heading: str, figures: Mapping[str, tuple[int, int]]) -> Table:
    rows = [
        {heading: name, "A": text.size(a), "B": text.size(b), "Change": text.change(b - a)}
        for name, (a, b) in figures.items()
    ]
    return Table(title, rows, [heading])
