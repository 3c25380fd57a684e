"""What a peer's front end would launch on Blackwell, written down with no GPU and replayed with no DSL."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Launch = tuple[Any, tuple[Any, ...]]  # a compiled function and its arguments


def launches_of(front_end: Callable[[], Sequence[Tensor]]) -> tuple[list[Launch], Sequence[Tensor]]:
    """Runs `front_end` on fake tensors. Gives what it called of all that it compiled, and its results."""
    from unittest import mock

    from cutlass import cute

    launches: list[Launch] = []
    really_compile = cute.compile

    def compile_only(*arguments: Any, **options: Any) -> Callable[..., None]:
        compiled = really_compile(*arguments, **options)
        return lambda *given: launches.append((compiled, given))

    with mock.patch.object(cute, "compile", compile_only):
        return launches, front_end()


def write(path: Path, launches: Sequence[Launch], inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    storages: dict[int, int] = defaultdict(lambda: len(storages))

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            view = [value.shape, value.stride(), value.storage_offset()]
            return {
                "storage": storages[id(storage)],
                "bytes": storage.nbytes(),
                "dtype": str(value.dtype),
                "view": view,
            }
        return list(map(described, value)) if isinstance(value, tuple | list) else getattr(value, "value", value)

    calls = [arguments for _, arguments in launches]
    path.write_text(json.dumps({"calls": described(calls), "inputs": described(inputs), "results": described(results)}))


def replay(path: Path, launch: Callable[[int, Any], None], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Scratch starts as zeros, as the front ends would leave it, and the results as NaN."""
    recorded, storages = json.loads(path.read_text()), {}

    def made(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(made, value)) if isinstance(value, list) else value
        if value["storage"] not in storages:
            storages[value["storage"]] = torch.zeros(value["bytes"], dtype=torch.uint8, device="cuda")
        return storages[value["storage"]].view(getattr(torch, value["dtype"].split(".")[1])).as_strided(*value["view"])

    for target, given in zip(made(recorded["inputs"]), inputs, strict=True):
        target.copy_(given)
    results = [result.fill_(math.nan) for result in made(recorded["results"])]
    for number, arguments in enumerate(made(recorded["calls"])):
        launch(number, arguments)
    return results
