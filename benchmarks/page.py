"""The measured tables of docs/benchmarks.md.

A region of a page starts with a comment that lists the keys of its tables, in their order. Its
first line starts with the hardware, in bold. Keys that have not been measured yet come last.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
REGION = re.compile(
    r"(?<=<!-- generated: )(?P<keys>[^>]*) -->\n(?P<body>.*?)(?=<!-- end -->)", re.S
)


class Table(NamedTuple):
    hardware: str
    cells: dict[str, dict[str, str]]  # by row, and then by column

    def ms(self, column: str) -> dict[str, float]:
        """The rows that have a time in that column."""
        found = {
            row: re.fullmatch(r"([\d.]+)( ±\d+%)?", c[column]) for row, c in self.cells.items()
        }
        return {row: float(match[1]) for row, match in found.items() if match}


def tables_of(page: str) -> dict[str, Table]:
    tables = {}
    for region in REGION.finditer(page):
        grids = re.findall(r"(?:^\|.*\n)+", region["body"], re.M)
        for key, grid in zip(region["keys"].split(), grids, strict=False):
            header, _, *rows = (
                [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in grid.splitlines()
            )
            cells = {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}
            tables[key] = Table(region["body"].split("**")[1], cells)
    return tables
