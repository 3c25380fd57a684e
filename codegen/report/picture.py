"""A plan as an SVG picture. ElementTree escapes all text, so a spec's name cannot become markup."""

import math
import textwrap
from collections.abc import Iterator, Sequence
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
    "do": "#cdb6ee",
    "ds": "#f5a99b",
    "dq": "#f8d489",
    "a": "#9ecbf0",
    "b": "#a6dcb0",
    "piece": "#f5a99b",
}
GREY = "#d8dee4"


def svg(programs: Sequence[Program], stem: str) -> str:
    """The modules of one spec, one below the other."""
    page = _Page()
    for program in programs:
        page.y += LINE * (program is not programs[0])
        _program(page, program, stem if program.direction == "forward" else f"{stem}, {program.direction}")
    return page.finish()


def _program(page: "_Page", program: Program, name: str) -> None:
    plan = program.main
    page.line(name, size=18, weight="bold")
    for text in (*title(program).splitlines(), f"Tiles of {plan.tile_q} x {plan.tile_kv}. {bound(plan)}."):
        page.line(text, fill=FAINT)
    for layout in plan.memories.values():
        page.heading(memory_summary(plan, layout))
        _memory(page, layout)
    page.heading("Warp roles, and the pipelines between them")
    _pipelines(page, plan)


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
    x = WIDTH
    for colour, text in entries:
        if x + CHARACTER * len(text) > WIDTH:
            x, page.y = 0, page.y + LINE
        page.box(x, page.y - 10, 11, 11, colour)
        page.text(x + 16, page.y, text, "start")
        x += CHARACTER * len(text) + 28


def _pipelines(page: _Page, plan: Plan) -> None:
    """A column for each role, in the order in which data reaches them, and an arrow for each channel."""
    readers = {channel: _readers(plan, channel) for channel in plan.channels}
    fed = {channel.consumer.role for channel in plan.channels}
    channels = sorted(plan.channels, key=lambda channel: (channel.producer.role in fed, len(readers[channel])))
    ordered = dict.fromkeys([*(role for c in channels for role in (c.producer.role, *readers[c])), *plan.roles])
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
    spans = {c: [centres[role] for role in (c.producer.role, *readers[c])] for c in channels}
    for channel in sorted(channels, key=lambda channel: (max(spans[channel]), spans[channel][0])):
        page.y += BAR
        _arrow(page, channel, spans[channel][0], spans[channel][1:], column)
    page.y += BAR / 2


def _readers(plan: Plan, channel: Channel) -> list[Role]:
    warps = plan.reader(channel)
    return [role for role in plan.roles if role.first_warp < warps.end_warp and warps.first_warp < role.end_warp]


def _arrow(page: _Page, channel: Channel, start: float, ends: Sequence[float], column: float) -> None:
    """From the producer to each consumer, with a square for each slot beside the producer."""
    middle = start + math.copysign(column / 2, ends[0] - start)
    for end in ends:
        back = math.copysign(9, start - end)
        if end == start:  # a role's teams hand it to each other
            middle = start + column / 4
            line = f"M{start:.1f} {page.y}h{column / 2 - 10:.1f}v12H{end:.1f}"
        else:
            line = f"M{start:.1f} {page.y}H{end:.1f}"
        page.add("path", d=f"{line}m{back} -4l{-back} 4l{back} 4", stroke=INK, fill="none")
    slot = min(12, 120 / channel.stages)
    colour = COLOURS.get(channel.before or channel.name, GREY)
    for stage in range(channel.stages):
        page.box(middle + (stage - channel.stages / 2) * slot, page.y - 6, slot, 12, colour)
    page.text(middle, page.y - 11, f"{channel.name}: {channel.stages} slot{'s' * (channel.stages > 1)}")
