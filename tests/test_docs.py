"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    spans = [span for block in parsed(page) for span in block.children or ()]
    found = [span.attrs.get("href") or span.attrs.get("src") for span in spans]
    return [link for link in found if link and ":" not in link]


def anchors(page):
    """As GitHub makes them, which numbers the repeats of a heading."""
    blocks = parsed(page)
    headings = [blocks[i + 1].content for i, b in enumerate(blocks) if b.type == "heading_open"]
    names = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)
    return {*names, *(f"{name}-{n}" for name, count in names.items() for n in range(1, count))}


def broken_links(pages):
    headings = {page: anchors(page) for page in pages}
    broken = []
    for page in pages:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in headings.get(target, ())):
                broken.append(f"{page.name}: {link}")
    return broken


def test_every_link_resolves():
    assert ROOT / "docs/usage.md" in PAGES
    assert broken_links(PAGES) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path.resolve() / "a.md"
    page.write_text("# It's\n\n## It's\n\n[1](#its-1) [2](a.md#its-2) [3](b.md) `[4](c.md)`\n")
    assert broken_links([page]) == ["a.md: a.md#its-2", "a.md: b.md"]
