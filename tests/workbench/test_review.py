"""`fmhagen diff`, and the record of `verify` that it reads."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from markdown_it import MarkdownIt

from fmhagen.cli import main
from fmhagen.loading.sources import target_of
from fmhagen.runtime import loader
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store import compiler
from fmhagen.runtime.store.compiler import dsl_version
from fmhagen.verify import Outcome
from fmhagen.workbench import records, sass
from tests.support import ROOT
from tests.support.fakes import TorchAttention

SPEC = "arch: sm_100a\ndtype: bf16\nhead_dim: 64\nsmem: {kv: {stages: 4}}\n"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def commit():
    git("add", ".")
    git("commit", "-m", "A step")


def build(name, text):
    Path("specs", name).write_text(text)
    assert main(["build", "specs"]) == 0


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("specs").mkdir()
    build("a.yaml", SPEC)
    build("b.yaml", SPEC.replace("64", "128"))
    git("init", "--initial-branch=main")
    commit()


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["diff", *(arguments or ["HEAD"])]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def verify(monkeypatch):
    """Runs the command, with its cases replaced by one whose outcome the test chooses."""

    def run(*arguments, misses=(), fault=False):
        def outcomes(*_):
            yield Outcome("a case", misses, 1, 0.0, 0.0)
            if fault:
                raise KernelError("faulted")

        monkeypatch.setattr(loader, "load_target", lambda target, bundle: TorchAttention().kernel())
        monkeypatch.setattr("fmhagen.verify.verify", outcomes)
        return main(["verify", *arguments])

    return run


def row(markdown, name):
    return next(line for line in markdown.splitlines() if line.startswith(f"| `generated/{name}.py`"))


def test_nothing_changed(diff):
    assert "No kernel has changed.\n\n<details><summary>Unchanged: 2</summary>" in diff()


def test_one_stage_count(diff, monkeypatch):
    build("a.yaml", SPEC.replace("stages: 4", "stages: 5"))
    text = diff()
    assert row(text, "a") == "| `generated/a.py` | changed | **not verified** |"
    assert "-smem: {kv: {stages: 4}}\n+smem: {kv: {stages: 5}}\n" in text
    assert "| `kv channel` | `4 slots` | `5 slots` |\n" in text
    assert "| `kv in SMEM` | `4 x 16384` | `5 x 16384` |\n" in text
    assert "lines, in the constants</summary>" in text and "-KV_STAGES = 4\n+KV_STAGES = 5\n" in text
    assert "### `generated/b.py`" not in text and "| `tile`" not in text
    monkeypatch.chdir("specs")
    assert diff() == text


def test_added_removed_reworded_and_stale_kernels(diff):
    for path in ("specs/b.yaml", "generated/b.py"):
        Path(path).unlink()
    build("a.yaml", f"# A comment.\n{SPEC}")
    build("c.yaml", SPEC.replace("sm_100a", "sm_90a"))
    text = diff()
    assert [row(text, name).split(" | ")[1] for name in "abc"] == ["same code", "removed", "added"]
    assert "+# A comment." in text and "+arch: sm_90a" in text and "| `SMEM bytes` |  | `" in text
    Path("specs/a.yaml").write_text(SPEC + "mask: causal\n")
    assert "| same code, **stale** |" in row(diff(), "a")


def test_adding_changing_and_removing_a_backward(diff):
    def kinds(text):
        return re.findall(r"^\| `generated/a\w*\.py` \| (.*?) \|", text, re.MULTILINE)

    git("rm", "specs/b.yaml", "generated/b.py")
    build("a.yaml", hopper := SPEC.replace("sm_100a", "sm_90a"))
    commit()
    Path("specs/a.yaml").write_text(hopper + "backward: true\n")
    assert kinds(diff()) == ["same code", "missing, **stale**"]
    main(["build", "specs"])
    text = diff()
    assert kinds(text) == ["same code", "added"]
    forward, backward = text.split("### `generated/a_backward.py`")
    assert "+backward: true" in forward and "The spec is that of `generated/a.py`." in backward
    assert "| `SMEM bytes` |  | `" in backward
    commit()

    build("a.yaml", hopper + "backward: {deterministic: true}\n")
    text = diff()
    assert kinds(text) == ["same code", "changed"]
    assert "| `deterministic` | `when a call asks` | `always` |" in text

    Path("specs/a.yaml").write_text(hopper)
    assert kinds(diff()) == ["same code", "changed, **stale**"]
    Path("generated/a_backward.py").unlink()
    assert kinds(diff()) == ["same code", "removed"]


def test_others_changes_to_main_show_only_on_request(diff):
    git("branch", "mine")
    build("b.yaml", SPEC)
    commit()
    git("checkout", "mine")
    build("a.yaml", SPEC + "mask: causal\n")
    assert "Compared with the merge base" in diff("main")
    for revision, state in [("main", "unchanged"), ("main...HEAD", "unchanged"), ("main..", "changed")]:
        assert f"| {state} |" in row(text := diff(revision), "b") and "| changed |" in row(text, "a")
    assert main(["diff", "mine...main"]) == 1


def test_a_spec_that_is_not_built_is_named_and_other_yaml_is_not(diff):
    Path("specs/c.yaml").write_text(SPEC)
    Path("packaging.yaml").write_text("arch: amd64\nhead_dim: 64\n")
    text = diff()
    assert "| `specs/c.yaml` | new spec, **not built** |" in text and "run `fmhagen build specs/c.yaml`" in text
    assert "packaging" not in text


def test_a_renamed_spec_takes_a_few_lines_and_their_advice_works(diff):
    git("mv", "specs/a.yaml", "specs/c.yaml")
    text = diff()
    assert "| `specs/c.yaml` | renamed from `specs/a.yaml`, **not built** |" in text
    assert "### `generated/a.py`\n\n**Stale:** its spec `specs/a.yaml` is gone. Delete this module" in text
    assert len(text.splitlines()) < 30
    Path("generated/a.py").unlink()
    assert main(re.search("run `fmhagen (.*?)`", text)[1].split()) == main(["build", "specs", "--check"]) == 0
    text = diff()
    assert "| renamed from `generated/a.py` |" in row(text, "c") and "###" not in text


def edit(source, target, old, new):
    text = Path(source).read_text()
    assert old in text
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("path", ["generated/mine.py", "forks/a.py", "mine.py", "src/kernels/mine.py"])
def test_a_fork_is_shown_against_what_its_spec_builds(path, diff):
    edit("generated/a.py", path, "KV_STAGES = 4", "KV_STAGES = 3")
    text = diff()
    assert (
        f"| `{path}` | added, fork | **not verified** |" in text and "A fork of the module of `specs/a.yaml`." in text
    )
    assert "Against what its spec builds: +1 -1 lines" in text and "-KV_STAGES = 4\n+KV_STAGES = 3\n" in text
    assert "tale" not in text and "esource" not in text
    commit()
    edit(path, path, "KV_STAGES = 3", "KV_STAGES = 2")
    assert "-KV_STAGES = 4\n+KV_STAGES = 2\n" in (text := diff()) and "-KV_STAGES = 3\n+KV_STAGES = 2\n" in text


def test_an_edit_in_place_is_stale_and_is_shown_once(diff):
    edit("generated/a.py", "generated/a.py", "KV_STAGES = 4", "KV_STAGES = 3")
    text = diff()
    assert "| changed, **stale** |" in row(text, "a") and text.count("+KV_STAGES = 3") == 1
    assert "to keep an edit, copy the module first" in text and "esource" not in text


def test_a_hunk_that_modules_share_is_shown_once(diff):
    for name in "ab":
        edit(f"generated/{name}.py", f"generated/{name}.py", "LOG2_E = 1.44", "LOG2_E = 1.45")
    commit()
    build("a.yaml", SPEC.replace("stages: 4", "stages: 5"))
    own, shared = diff().split("### Shared by several modules")
    assert "LOG2_E =" not in own and "+KV_STAGES = 5" in own
    assert shared.count("+LOG2_E = 1.44") == 1 and "In 2 modules" in shared and "`a`, `b`" in shared


def test_both_sides_are_compiled_on_request(diff, monkeypatch, capsys):
    def compile_module(module, workdir):
        if (stages := module.constants["KV_STAGES"]) == 2:
            raise KernelError("too few")
        return SimpleNamespace(registers=100 + stages, spill_bytes=0, cubin=None)

    monkeypatch.setattr(compiler, "compile_module", compile_module)
    monkeypatch.setattr(sass, "disassemble", lambda cubin: "")
    monkeypatch.setattr(sass, "score_loop", lambda *_: sass.ScoreLoop(Counter(MUFU=9), 2))
    build("a.yaml", SPEC.replace("stages: 4", "stages: 5"))
    edit("generated/b.py", "mine.py", "KV_STAGES = 4", "KV_STAGES = 3")
    costs = diff("HEAD", "--compile").partition("SASS instructions a score |\n")[2].partition("\n\n")[0]
    assert costs.splitlines()[1:] == [
        "| `generated/a.py` | 104 → 105 | 0 | 4.50 |",
        "| `mine.py` | 104 → 103 | 0 | 4.50 |",
    ]
    edit("mine.py", "mine.py", "KV_STAGES = 3", "KV_STAGES = 2")
    assert main(["diff", "HEAD", "--compile"]) == 1
    assert "| `mine.py` | 104 → **does not compile** |" in capsys.readouterr().out


def test_a_fork_gets_a_record_of_its_own(verify, diff):
    edit("generated/a.py", "generated/mine.py", "KV_STAGES = 4", "KV_STAGES = 3")
    assert verify("generated/mine.py") == 0
    assert "passed natively" in row(diff(), "mine") and "not verified" in row(diff(), "a")


def test_a_large_change_is_cut_short_and_names_its_functions(diff):
    build("a.yaml", SPEC.replace("sm_100a", "sm_90a"))
    text = diff()
    assert "more lines\n```" in text and "in the constants, " in text and len(text) < 20_000


def test_names_and_comments_stay_text(diff):
    build("x.yaml", f"# ```\n# </details> <img src=x> ````\n{SPEC}")
    Path("specs/x.yaml").rename("specs/`|<b>x.yaml")
    Path("generated/x.py").unlink()
    assert main(["build", "specs/`|<b>x.yaml", "-o", "`|<i>"]) == 0
    page = MarkdownIt().enable("table").render(diff())
    assert "<td><code>`|&lt;i&gt;/b_x.py</code></td>" in page and "+# &lt;/details&gt; &lt;img src=x&gt;" in page
    assert "<img" not in page and "<i>" not in page


def test_a_header_cannot_quote_a_file_from_outside_the_repository(diff, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "private.yaml").write_text("private: words")
    Path("specs/link.yaml").symlink_to(outside)
    for name, spec in [("absolute", outside), ("relative", os.path.relpath(outside)), ("link", "specs/link.yaml")]:
        Path(f"generated/{name}.py").write_text(Path("generated/a.py").read_text().replace("specs/a.yaml", str(spec)))
    assert "words" not in diff()


@pytest.mark.parametrize("revision", ["nowhere", "--output=file", "HEAD:specs"])
def test_a_wrong_revision(revision, capsys):
    assert main(["diff", "--", revision]) == 1
    assert f"this repository has no revision {revision}" in capsys.readouterr().err


def test_outside_a_repository(tmp_path_factory, monkeypatch, capsys):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("elsewhere"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(folder.parent))
    assert main(["diff", "HEAD"]) == 1
    assert "not a git repository" in capsys.readouterr().err


def test_a_pass_is_recorded_for_that_module_and_that_way_of_running(verify, diff):
    assert verify("specs/a.yaml", "--emulate") == 0
    assert row(diff(), "a").endswith(f"| passed emulated on `cpu`, DSL `{dsl_version()}` |")
    assert verify("generated/a.py") == 0
    assert "passed natively" in row(diff(), "a") and "passed emulated" in row(diff(), "a")
    assert "not verified" in row(diff(), "b")


def test_a_record_outlives_neither_the_content_nor_the_dsl(verify, diff, monkeypatch):
    verify("specs")
    build("a.yaml", SPEC + "mask: causal\n")
    assert "not verified" in row(diff(), "a") and "passed" in row(diff(), "b")
    monkeypatch.setattr(records, "installed_dsl", lambda: "4.9.99")
    assert "not verified" in row(diff(), "b")


@pytest.mark.parametrize("failure", [{"misses": ("wrong",)}, {"fault": True}])
def test_any_failure_replaces_a_pass_and_only_a_whole_run_restores_it(verify, diff, failure):
    verify("specs/a.yaml")
    assert verify("specs/a.yaml", "--case", "ragged", **failure) == 1
    assert verify("specs/a.yaml", "--case", "ragged") == 0
    assert "**FAILED** natively" in row(diff(), "a")


def test_a_stale_module_gets_no_record(verify, capsys):
    Path("specs/a.yaml").write_text(SPEC + "mask: causal\n")
    assert verify("specs/a.yaml") == 0
    assert "not recorded: generated/a.py is missing or stale" in capsys.readouterr().out
    assert not Path("generated/verified").exists()


def test_with_a_bundle_the_record_names_the_dsl_that_compiled_it(verify):
    entry = {"name": "a", "arch": "sm_100a", "emulator": None, "sha256": "0" * 64, "lints": ""}
    entry |= {
        "registers": 0,
        "spill_bytes": 0,
        "seconds": 0,
        "toolchain": {"dsl": "4.9.7", "cuda": "13.0", "machine": ""},
    }
    Path("manifest.json").write_text(
        json.dumps({"format": 1, "specs": {}, "kernels": {target_of("specs/a.yaml").key: entry}})
    )
    verify("specs/a.yaml", "--bundle", ".")
    assert json.loads(Path("generated/verified/a.native.json").read_text())["dsl"] == "4.9.7"


def test_a_damaged_record_is_no_pass(verify, diff):
    verify("specs/a.yaml")
    Path("generated/verified/a.native.json").write_text("<<<<<<< HEAD")
    assert "not verified" in row(diff(), "a")


def example(first_key):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "review.md").read_text(), re.DOTALL)
    return yaml.safe_load(next(block for block in blocks if block.startswith(first_key)))


def test_the_documented_hook_and_ci_steps_fail_until_the_modules_are_rebuilt():
    hook = example("repos")["repos"][0]["hooks"][0]["entry"].split()[1:]
    steps = [step.get("run", "").partition(" >>")[0].split() for step in example("name")["jobs"]["kernels"]["steps"]]
    summary, check = (next(step[1:] for step in steps if step[:2] == ["fmhagen", name]) for name in ("diff", "build"))
    Path("specs/a.yaml").write_text(SPEC + "mask: causal\n")
    git("commit", "-am", "Forget to build")
    assert [main(command) for command in (hook, summary, check)] == [1, 0, 1]
    main(["build", "specs"])
    git("add", "generated")
    assert [main(command) for command in (hook, summary, check)] == [0, 0, 0]


def test_the_hook_judges_what_is_staged(capsys, monkeypatch):
    hook = example("repos")["repos"][0]["hooks"][0]["entry"].split()[1:]
    build("c.yaml", SPEC)
    assert main(hook) == 0
    git("add", "specs")
    assert main(hook) == 1
    assert "missing: generated/c.py" in capsys.readouterr().out
    git("add", "generated")
    Path("specs/c.yaml").write_text("half an edit")
    assert main(hook) == 0
    git("rm", "-f", "specs/c.yaml")
    monkeypatch.chdir("specs")
    assert main(["build", ".", "--check", "--staged"]) == 1
    assert "orphaned: ../generated/c.py" in capsys.readouterr().out
