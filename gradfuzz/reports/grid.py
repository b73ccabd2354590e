"""The coverage table in plain text: as few grids as a terminal's width allows."""

from dataclasses import replace

from gradfuzz.reports.coverage import Column, Coverage, Group
from gradfuzz.reports.wording import one_line


def grids(coverage: Coverage, title: str, width: int) -> list[list[str]]:
    """`title` heads the rows' names."""
    names = [title, *map(one_line, coverage.rows)]
    name_width = max(map(len, names)) + 1
    groups = [*coverage.by_format, *coverage.sensitivity, *coverage.properties]
    roomy = _packed(groups, width - name_width, gap=1)
    tight = _packed(groups, width - name_width, gap=0)
    packed = roomy if len(roomy) <= len(tight) else tight
    name_block = [name.ljust(name_width) for name in names]
    return [_side_by_side([name_block, *blocks]) for blocks in packed]


def _packed(groups: list[Group], room: int, gap: int) -> list[list[list[str]]]:
    """For each grid, the blocks of lines that stand side by side in it."""
    packed: list[list[list[str]]] = []
    used = room
    for block in (block for group in groups for block in _blocks(group, room, gap)):
        # The bar before a block takes a column. A line's last space is stripped, and takes none.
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
    is_too_wide = max(map(len, block)) >= room
    if is_too_wide and len(group.columns) > 1:
        half = (len(group.columns) + 1) // 2
        left = replace(group, columns=group.columns[:half])
        right = replace(group, columns=group.columns[half:])
        return _blocks(left, room, gap) + _blocks(right, room, gap)
    # Headings in two lines take the place of the group's name.
    is_tall = len(block) > len(group.columns[0].squares) + 1
    if not is_tall:
        block = [f" {line}" for line in _title(group, len(block[0]))] + block
    width = max(map(len, block)) + gap
    return [[line.ljust(width) for line in block]]


def _title(group: Group, width: int) -> list[str]:
    """It has two lines at most. Where no route takes the first, a long name goes over both."""
    if group.route:
        return [group.route, group.name]
    if len(group.name) < width:
        return [group.name]
    first_word, _, rest = group.name.partition(" ")
    return [first_word, rest] if rest else [first_word]


def _column(column: Column, gap: int) -> list[str]:
    """A flag, or the space where it would be, ends each line."""
    entries = [(word, "") for word in one_line(column.heading).split("_", 1)]
    entries += [(square.text, square.flag) for square in column.squares]
    width = max(len(text) for text, _ in entries) + gap
    return [f"{text:>{width}}{flag:1}" for text, flag in entries]


def _side_by_side(blocks: list[list[str]], bar: str = "|") -> list[str]:
    """Their last lines are set level. The lines of each block are equally long."""
    height = max(map(len, blocks))
    padded = [[" " * len(block[0])] * (height - len(block)) + block for block in blocks]
    return [bar.join(parts).rstrip() for parts in zip(*padded, strict=True)]
