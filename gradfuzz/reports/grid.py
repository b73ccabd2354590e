"""The coverage table in plain text: as few grids as a terminal's width allows."""

from dataclasses import replace

from gradfuzz.reports.coverage import Column, Coverage, Group
from gradfuzz.reports.wording import one_line


def grids(coverage: Coverage, title: str, width: int) -> list[list[str]]:
    """`title` heads the rows' names."""
    names = [title, *map(one_line, coverage.rows)]
    name_width = max(map(len, names)) + 1
    groups = [*coverage.cells, *coverage.sensitivity, *coverage.properties]
    roomy, tight = (_packed(groups, width - name_width, gap) for gap in (1, 0))
    packed = roomy if len(roomy) <= len(tight) else tight
    return [_side_by_side([[name.ljust(name_width) for name in names], *each]) for each in packed]


def _packed(groups: list[Group], room: int, gap: int) -> list[list[list[str]]]:
    """For each grid, the blocks of lines that stand side by side in it."""
    packed: list[list[list[str]]] = []
    used = room
    for block in (block for group in groups for block in _blocks(group, room, gap)):
        # With the bar before it. A line's last space is stripped.
        needed = len(block[0]) + 1
        if used + needed > room + 1:
            packed.append([])
            used = 0
        packed[-1].append(block)
        used += needed
    return packed


def _blocks(group: Group, room: int, gap: int) -> list[list[str]]:
    """One block, or several where it is too wide for a grid of its own."""
    block = _side_by_side([_column(column, gap) for column in group.columns], bar="")
    if max(map(len, block)) >= room and (half := (len(group.columns) + 1) // 2) < len(
        group.columns
    ):
        parts = group.columns[:half], group.columns[half:]
        return [b for part in parts for b in _blocks(replace(group, columns=part), room, gap)]
    # A heading in two lines takes the place of the group's name.
    is_tall = len(block) > len(group.columns[0].squares) + 1
    block = [*(f" {text}" for text in (group.route, group.name) if text and not is_tall), *block]
    width = max(map(len, block)) + gap
    return [[line.ljust(width) for line in block]]


def _column(column: Column, gap: int) -> list[str]:
    """A flag, or the space where it would be, ends each line."""
    entries = [(word, "") for word in one_line(column.heading).split("_", 1)]
    entries += [(square.text, square.flag) for square in column.squares]
    width = max(len(text) for text, _ in entries) + gap
    return [f"{text:>{width}}{flag:1}" for text, flag in entries]


def _side_by_side(blocks: list[list[str]], bar: str = "|") -> list[str]:
    """Their last lines level. The lines of each block are equally long."""
    height = max(map(len, blocks))
    padded = [[" " * len(block[0])] * (height - len(block)) + block for block in blocks]
    return [bar.join(parts).rstrip() for parts in zip(*padded, strict=True)]
