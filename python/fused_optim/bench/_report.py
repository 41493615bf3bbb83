"""The results as Markdown tables."""

from ._case import OURS
from ._run import Row


def table(rows: list[Row]) -> str:
    """Of one case, with its notes below."""
    notes = dict.fromkeys(f"Note: {note}" for row in rows for note in row.notes)
    return "\n".join([_grid(rows), *([""] if notes else []), *notes])


def _grid(rows: list[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name in row.ms)
    lines = [[f"{rows[0].case}, ms", *(row.workload for row in rows)]]
    for name in names:
        lines.append([name, *(_figure(row.ms[name]) if name in row.ms else "" for row in rows)])
    lines.append(["speed-up over the fastest peer", *map(_speedup, rows)])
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


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def _speedup(row: Row) -> str:
    peers = [ms for name, ms in row.ms.items() if name != OURS]
    return f"{min(peers) / row.ms[OURS]:.2f}x" if peers and OURS in row.ms else ""


def _share_of_roof(row: Row) -> str:
    return f"{row.roof_ms / row.ms[OURS]:.0%}" if OURS in row.ms else ""
