"""A module's resources, read from its docstring: another revision's spec cannot be planned by today's compiler."""

import re


def resources(module: str) -> dict[str, str]:
    """By name. SMEM addresses only follow from the sizes."""
    found: dict[str, str] = {}
    for section in module.partition('"""')[2].partition('"""')[0].split("\n\n")[1:]:
        heading, *rows = section.split("\n")
        name, _, summary = heading.partition(": ")
        found |= {name: summary} if summary else {}
        for cells in (re.split(r"\s{2,}", row.strip()) for row in rows):
            match name.partition(" ")[0], cells:
                case "Choices", [choice, value]:
                    found[choice] = value
                case "Warps", [warps, role, registers, *_]:
                    found[f"{role} role"] = f"warps {warps}, {registers}"
                case "Channels", [channel, _, slots]:
                    found[f"{channel} channel"] = slots
                case "SMEM" | "TMEM" as memory, [region, span, size] if not region.endswith("barriers"):
                    found[f"{region} in {memory}"] = f"{size} at {span}" if memory == "TMEM" else size
    return found
