"""A plan as an SVG picture. ElementTree escapes all text, so a spec's name cannot become markup."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from xml.etree import ElementTree

from ..model.allocator import MemoryMap, Region
from ..model.plan import Plan
from ..model.program import Program
from ..model.warps import Channel, Role
from ..spec.errors import printable
from .explain import bound, memory_summary, title, warp_range

MARK = "<!-- Drawn by fmhagen. -->\n"
MARGIN, WIDTH = 24, 912  # of what lies between the margins
LINE, BAR = 20, 40
CHARACTER = 7  # a generous width, for deciding whether a label fits
INK, FAINT, RULE = "#1f2328", "#59636e", "#c8d1da"

# A buffer, and the channel that hands it over, have one colour. Barriers and other small regions are grey.
COLOURS = {
    "q": "#9ecbf0",
    "kv": "#a6dcb0",
    "k": "#a6dcb0",
    "v": "#d3e59a",
    "s": "#f8d489",
    "p": "#f5a99b",
    "o": "#cdb6ee",
}
GREY = "#d8dee4"


def svg(program: Program, name: str) -> str:
    page, plan = _Page(), program.main
    page.line(name, size=18, weight="bold")
    for text in (*title(program).splitlines(), f"Tiles of {plan.tile_q} x {plan.tile_kv}. {bound(plan)}."):
        page.line(text, fill=FAINT)
    for layout in plan.memories.values():
        page.heading(memory_summary(plan, layout))
        _memory(page, layout)
    page.heading("Warp roles, and the pipelines between them")
    _pipelines(page, plan)
    return page.finish()


class _Page:
    """Is filled from the top. `y` is where the next thing goes; x counts from the left margin."""

    def __init__(self) -> None:
        self.body = ElementTree.Element("g", transform=f"translate({MARGIN} 0)")
        self.y = MARGIN / 2

    def add(self, tag: str, **attributes: object) -> ElementTree.Element:
        written = {k.replace("_", "-"): f"{v:.1f}" if isinstance(v, float) else str(v) for k, v in attributes.items()}
        return ElementTree.SubElement(self.body, tag, written)

    def text(self, x: float, y: float, text: str, anchor: str = "middle", fill: str = INK, **font: object) -> None:
        style = {f"font_{name}": value for name, value in font.items()}
        self.add("text", x=x, y=y, text_anchor=anchor, fill=fill, **style).text = printable(text)

    def box(self, x: float, y: float, width: float, height: float, fill: str, stroke: str = INK) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, fill=fill, stroke=stroke, stroke_width=0.7)

    def line(self, text: str, fill: str = INK, **font: object) -> None:
        self.y += LINE
        self.text(0, self.y, text, "start", fill, **font)

    def heading(self, text: str) -> None:
        self.y += LINE
        self.line(text, size=14, weight="bold")
        self.y += LINE / 2

    def finish(self) -> str:
        width, height = str(WIDTH + 2 * MARGIN), f"{self.y + MARGIN:.0f}"
        frame = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
        font = {"font-family": "Helvetica, Arial, sans-serif", "font-size": "12"}
        root = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **frame, **font})
        ElementTree.SubElement(root, "rect", width=width, height=height, fill="white")
        root.append(self.body)
        ElementTree.indent(root)
        return MARK + ElementTree.tostring(root, encoding="unicode") + "\n"


def _memory(page: _Page, layout: MemoryMap) -> None:
    """The whole capacity as a bar, with a box for each stage. A region that reuses another lies in its lower half."""
    scale = WIDTH / layout.memory.capacity
    hosts = {region.reuses for region in layout.regions}
    page.box(0, page.y, WIDTH, BAR, "white", RULE)
    for region in sorted(layout.regions, key=lambda region: bool(region.reuses)):
        top, height = (page.y + BAR / 2, BAR / 2) if region.reuses else (page.y, BAR)
        for start, label in _stages(region):
            page.box(start * scale, top, region.size * scale, height, COLOURS.get(region.name, GREY))
            if CHARACTER * len(label) <= region.size * scale:
                middle = top + (BAR / 4 if region.name in hosts else height / 2)
                page.text((start + region.size / 2) * scale, middle + 4, label)
    page.y += BAR
    _addresses(page, layout, scale)
    _legend(page, layout)


def _stages(region: Region) -> Iterator[tuple[int, str]]:
    for stage in range(region.stages):
        yield region.start + stage * region.stride, f"{region.name}{stage if region.stages > 1 else ''}"


def _addresses(page: _Page, layout: MemoryMap, scale: float) -> None:
    """The capacity, and as many of the regions' edges as have room."""
    edges = {start + side for region in layout.regions for start, _ in _stages(region) for side in (0, region.size)}
    room, shown = CHARACTER * (len(str(layout.memory.capacity)) + 1), list[int]()
    for address in (0, layout.memory.capacity, *sorted(edges)):
        if all(abs(address - other) * scale >= room for other in shown):
            shown.append(address)
            page.add("path", d=f"M{address * scale:.1f} {page.y}v5", stroke=FAINT)
            page.text(address * scale, page.y + 17, str(address), fill=FAINT, size=11)
    page.y += LINE


def _legend(page: _Page, layout: MemoryMap) -> None:
    entries = [
        (COLOURS[r.name], f"{r.name}: {r.stages} x {r.size}{f', inside {r.reuses}' if r.reuses else ''}")
        for r in layout.regions
        if r.name in COLOURS
    ]
    if rest := sum(region.end - region.start for region in layout.regions if region.name not in COLOURS):
        entries.append((GREY, f"barriers and the like: {rest}"))
    page.y += LINE
    starts = itertools.accumulate((CHARACTER * len(text) + 28 for _, text in entries), initial=0)
    for x, (colour, text) in zip(starts, entries, strict=False):
        page.box(x, page.y - 10, 11, 11, colour)
        page.text(x + 16, page.y, text, "start")


def _pipelines(page: _Page, plan: Plan) -> None:
    """A column for each role, in the order in which data reaches them, and an arrow for each channel."""
    fed = {channel.consumer.role for channel in plan.channels}
    channels = sorted(plan.channels, key=lambda channel: channel.producer.role in fed)
    ordered = dict.fromkeys([*(role for c in channels for role in (c.producer.role, _reader(plan, c))), *plan.roles])
    column = WIDTH / len(ordered)
    centres = {role: (index + 0.5) * column for index, role in enumerate(ordered)}
    height, rows = 4.5 * LINE, (len(channels) + 0.5) * BAR
    for role, x in centres.items():
        page.add("path", d=f"M{x:.1f} {page.y + height}v{rows}", stroke=RULE, stroke_width=2)
        page.box(x - column / 2 + 5, page.y, column - 10, height, "#f6f8fa")
        page.text(x, page.y + LINE, role.name, size=14, weight="bold")
        page.text(
            x, page.y + 1.9 * LINE, f"warp{'s' * (role.warps > 1)} {warp_range(role)}, {role.registers} registers"
        )
        for number, words in enumerate(textwrap.wrap(role.job, int(column / 6.2), max_lines=3)):
            page.text(x, page.y + (2.7 + 0.7 * number) * LINE, words, fill=FAINT, size=11)
    page.y += height
    spans = {channel: (centres[channel.producer.role], centres[_reader(plan, channel)]) for channel in channels}
    for channel in sorted(channels, key=lambda channel: (max(spans[channel]), spans[channel][0])):
        page.y += BAR
        _arrow(page, channel, *spans[channel], column)
    page.y += BAR / 2


def _reader(plan: Plan, channel: Channel) -> Role:
    """The role that frees a slot, unless another overwrites it first: an S with P inside is read by P's producer."""
    guests = [region.name for region in plan.tmem.regions if region.reuses == channel.name] if plan.tmem else []
    return plan.channel(guests[0]).producer.role if guests else channel.consumer.role


def _arrow(page: _Page, channel: Channel, start: float, end: float, column: float) -> None:
    """From producer to consumer, with a square for each slot beside the producer."""
    back, middle = math.copysign(9, start - end), start + math.copysign(column / 2, end - start)
    page.add("path", d=f"M{start:.1f} {page.y}H{end:.1f}m{back} -4l{-back} 4l{back} 4", stroke=INK, fill="none")
    slot = min(12, 120 / channel.stages)
    for stage in range(channel.stages):
        page.box(middle + (stage - channel.stages / 2) * slot, page.y - 6, slot, 12, COLOURS.get(channel.name, GREY))
    page.text(middle, page.y - 11, f"{channel.name}: {channel.stages} slot{'s' * (channel.stages > 1)}")
