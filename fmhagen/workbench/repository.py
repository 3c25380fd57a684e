"""The files of the git repository around the working folder: in its working tree, in its index and at a commit."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fmhagen.codegen.spec.document import decode_text
from fmhagen.codegen.spec.errors import printable
from fmhagen.runtime.errors import KernelError


@dataclass(frozen=True)
class Tree:
    """The files at a commit, or with none those of the working tree. Paths start at the root."""

    root: Path
    commit: str | None = None

    @classmethod
    def working(cls) -> Self:
        return cls(Path(_git(Path(), "rev-parse", "--show-toplevel").decode(errors="surrogateescape")[:-1]))

    def read(self, path: Path) -> str:
        """Empty for a file that is not there. A header must not bring a file from elsewhere into a pull request."""
        try:
            if self.commit:
                return decode_text(_git(self.root, "cat-file", "blob", f"{self.commit}:{path}"))
            file = Path(os.path.realpath(self.root / path))
            return decode_text(file.read_bytes()) if file.is_relative_to(self.root) else ""
        except (KernelError, OSError, ValueError):
            return ""

    def search(self, pattern: str, suffixes: Sequence[str]) -> list[Path]:
        """The files with a line that matches, less those that git ignores."""
        globs = [f":(icase)*{suffix}" for suffix in suffixes]
        found = _git(self.root, "grep", "--no-color", "-lzE", "-e", pattern, self.commit or "--untracked", "--", *globs)
        return [Path(name.removeprefix(f"{self.commit}:")) for name in os.fsdecode(found).split("\0")[:-1]]


def base_of(root: Path, revision: str) -> tuple[Tree, str]:
    """What to compare with, and a remark if that is not the revision itself. As in git, REV.. skips the merge base."""
    direct = ".." in revision and "..." not in revision
    name, _, other = revision.partition(".." if direct else "...")
    commit = _commit(root, name or "HEAD")
    if other and _commit(root, other) != _commit(root, "HEAD"):
        raise KernelError(f"`fmhagen diff` compares with the working tree: check out {printable(other)} first")
    if direct or (base := _git(root, "merge-base", commit, "HEAD").decode().strip()) == commit:
        return Tree(root, commit), ""
    if base:
        return Tree(root, base), f"Compared with the merge base, {base[:10]}."
    return Tree(root, commit), "This clone holds no merge base, so others' changes may show in reverse: fetch more."


def export_staged(paths: Sequence[Path], folder: Path) -> Path:
    """Copies what is staged under `paths` into `folder`. Returns the place there that stands for the working folder."""
    names = _git(Path(), "--literal-pathspecs", "ls-files", "-z", "--", *map(str, paths))
    _git(Path(), "checkout-index", "-z", "--stdin", "--force", f"--prefix={folder}/", given=names)
    (here := folder / Path.cwd().relative_to(Tree.working().root)).mkdir(parents=True, exist_ok=True)
    return here


def _commit(root: Path, revision: str) -> str:
    found = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if not (commit := found.decode().strip()):
        raise KernelError(f"this repository has no revision {printable(revision)}; in a shallow clone, fetch it first")
    return commit


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    """Status 1 is git's way to say that it found nothing."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, input=given, capture_output=True)
    except FileNotFoundError:
        raise KernelError("this needs git, and PATH has none") from None
    if done.returncode > 1:
        raise KernelError(f"git: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
