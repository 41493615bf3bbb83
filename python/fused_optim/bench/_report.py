"""The results as Markdown tables."""

from ._case import OURS
from ._run import Row


def table(rows: list[Row]) -> str:
    """Of one case, with its notes below."""
    notes = dict.fromkeys(f"Note: {note}" for row in rows for note in row.notes)
    return "\n".join([_grid(rows), *([""] if notes else []), *notes])


def _grid(rows: list[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name in row.times)
    lines = [[f"{rows[0].case}, ms", *(row.workload for row in rows)]]
    for name in names:
        lines.append([name, *(str(row.times.get(name, "")) for row in rows)])
    lines.append(["speed-up", *map(_speedup, rows)])
    lines.append(["share of the roof", *map(_share_of_roof, rows)])
    return markdown(lines)


def markdown(lines: list[list[str]]) -> str:
    """The first line is the header. All columns but the first are set right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in lines
    )


def speedup(theirs: float, ours: float) -> str:
    ratio = theirs / ours
    return f"{ratio:.0f}×" if ratio >= 20 else f"{ratio:.2f}×"


def _speedup(row: Row) -> str:
    peers = [time.ms for name, time in row.times.items() if name != OURS]
    return speedup(min(peers), row.times[OURS].ms) if peers and OURS in row.times else ""


def _share_of_roof(row: Row) -> str:
    return f"{row.roof_ms / row.times[OURS].ms:.0%}" if OURS in row.times else ""
