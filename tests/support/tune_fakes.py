"""A track with no GPU. It is a module of its own so that a worker process can import it quickly."""

import os
import re
import time


class ScriptedTrack:
    """`script` gives, by KV stage count, a kernel's microseconds or the way in which it fails.

    A backward's key is "backward N", for its own stage count.
    """

    def __init__(self, script, *settings):
        self.script = script

    def describe(self):
        return "a shape on a\nfake GPU"

    def fate(self, target):
        if steps := re.search(r"^    step .* (\d+) slots$", target.module.text, re.MULTILINE):
            return self.script.get(f"backward {steps[1]}", 300)
        return self.script.get(int(re.search(r"^KV_STAGES = (\d+)", target.module.text, re.MULTILINE)[1]), 100)

    def misses(self, target, every_case):
        fate = self.fate(target)
        if fate == "faults":
            raise RuntimeError("CUDA error: an illegal memory access\nmore advice")
        if fate == "crashes":
            os._exit(1)
        if fate == "hangs":
            time.sleep(600)
        return ["a miss"] if fate == "is wrong" or (fate == "is subtly wrong" and every_case) else []

    def seconds(self, targets, rounds):
        return [1e-6 * (1 if isinstance(fate, str) else fate) for fate in map(self.fate, targets)]
