"""Recording specs, forbidding compilation, and the cache of rendered modules. test_bundle.py has damage and privacy."""

import ast
import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fmhagen
from fmhagen.api.kernels import forget_kernels
from fmhagen.cli import main
from fmhagen.codegen.emit import build
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.spec.document import parse_document
from fmhagen.loading import rendered, serving, sources
from fmhagen.loading.sources import module_of
from fmhagen.runtime import loader
from fmhagen.runtime.store.bundle import Bundle
from tests.runtime.store.test_compile import pretend_gpus
from tests.support.fakes import TOY
from tests.support.machine import pretend_compiler

SPEC = "arch: sm_90a\ndtype: bf16\nhead_dim: 64\n"


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    """The real loader, cache and bundles, around a compiler and a launch that do nothing."""
    pretend_gpus(monkeypatch, (9, 0))
    monkeypatch.setattr(loader, "open_library", lambda library, function: lambda *arguments: None)
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("FMHAGEN_RECORD", "FMHAGEN_NO_COMPILE"):
        monkeypatch.delenv(name, raising=False)
    return pretend_compiler(monkeypatch)


@pytest.fixture
def attend(monkeypatch):
    """Calls `attention` as a new process would."""
    monkeypatch.setattr(loader, "arch_of", lambda device: "sm_90a")
    monkeypatch.setattr(loader, "suitable_gpus", lambda target: {torch.device("cpu"): 132})

    def call(**options):
        forget_kernels()
        fmhagen.attention(*torch.zeros(3, 1, 9, 2, 64, dtype=torch.bfloat16), **options)

    yield call
    forget_kernels()


def test_record_then_compile_then_serve(attend, compilations, tmp_path, monkeypatch):
    def program():
        attend(causal=True)
        attend(window=(7, 0))
        attend(causal=True)
        fmhagen.load("hd128_causal_sm90")
        fmhagen.load(TOY)

    monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path / "used"))
    program()
    used = sorted((tmp_path / "used").iterdir())
    assert [path.stem for path in used] == sorted(compilations) and len(used) == 4

    assert main(["compile", *map(str, used), "-o", str(tmp_path / "kernels")]) == 0
    compilations.clear()
    monkeypatch.setenv("FMHAGEN_BUNDLE", str(tmp_path / "kernels"))
    monkeypatch.setenv("FMHAGEN_CACHE_DIR", str(used[0] / "cannot be made"))
    program()
    with pytest.raises(fmhagen.KernelError, match=r"(?s)does not hold.*Its spec is:\narch: sm_90a.*softcap: 5\.0"):
        attend(softcap=5)
    assert not compilations


def test_no_compile_allows_the_cache_and_prints_what_it_lacks(attend, compilations, tmp_path, monkeypatch):
    attend(causal=True)
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    attend(causal=True)
    with pytest.raises(fmhagen.KernelError, match="FMHAGEN_NO_COMPILE forbids") as refusal:
        attend(window=8)
    assert len(compilations) == 1

    # What it printed is the spec to compile.
    (tmp_path / "missing.yaml").write_text(str(refusal.value).partition("Its spec is:\n")[2])
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "0")
    fmhagen.load(tmp_path / "missing.yaml")
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    attend(window=8)
    assert len(compilations) == 2


def test_no_compile_holds_for_a_damaged_entry_and_for_load(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(SPEC)
    fmhagen.load(tmp_path / "mine.yaml")
    next(tmp_path.glob("cache/*/*/*.so")).write_text("damaged")
    monkeypatch.setenv("FMHAGEN_NO_COMPILE", "1")
    with pytest.raises(fmhagen.KernelError, match=f"(?s)does not hold mine.*{SPEC.strip()}"):
        fmhagen.load(tmp_path / "mine.yaml")


def test_threads_that_miss_together_compile_once(compilations):
    with ThreadPoolExecutor(6) as pool:
        kernels = list(pool.map(fmhagen.load, ["hd128_causal_sm90"] * 6))
    assert len({kernel.key for kernel in kernels}) == len(compilations) == 1


def test_threads_never_parse_at_once(attend, monkeypatch):
    parsing, most, parse = [], [], ast.parse

    def slow_parse(*arguments, **options):
        parsing.append(None)
        time.sleep(0.005)
        most.append(len(parsing))
        parsing.pop()
        return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", slow_parse)
    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(*job) for job in [(attend,), (fmhagen.load, TOY), (fmhagen.load, "hd128_causal_sm90")] * 2]
    assert ([job.exception() for job in jobs], max(most)) == ([None] * 6, 1)


def test_a_bundle_for_the_other_architecture_is_refused_by_name(tmp_path):
    for arch in ("sm_90a", "sm_100a"):
        (tmp_path / arch).mkdir()
        (tmp_path / arch / "mine.yaml").write_text(SPEC.replace("sm_90a", arch))
    assert main(["compile", str(tmp_path / "sm_100a"), "-o", str(tmp_path / "kernels")]) == 0
    with pytest.raises(
        fmhagen.KernelError, match=r"kernels was compiled for sm_100a, and does not hold mine \(sm_90a\)"
    ):
        fmhagen.load(tmp_path / "sm_90a" / "mine.yaml", tmp_path / "kernels")


@pytest.fixture
def bundled(tmp_path):
    """A spec, and a bundle that holds its kernel."""
    (tmp_path / "mine.yaml").write_text(SPEC)
    assert main(["compile", str(tmp_path / "mine.yaml"), "-o", str(tmp_path / "kernels")]) == 0
    return tmp_path / "mine.yaml", tmp_path / "kernels"


@pytest.mark.filterwarnings("error")
def test_a_bundle_serves_its_spec_with_no_rendering_under_any_name_or_comment(bundled, tmp_path, monkeypatch):
    spec, bundle = bundled
    monkeypatch.setattr(rendered, "render", None)
    (tmp_path / "moved.yaml").write_text(f"# a comment\n{SPEC}")
    first, moved = fmhagen.load(spec, bundle), fmhagen.load(tmp_path / "moved.yaml", bundle)
    assert (moved.name, moved.key) == ("moved", first.key)
    assert fmhagen.load(next(bundle.glob("mine-*.py")), bundle).key == first.key


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ("mask: causal\n", fmhagen.KernelError, r"has a stale mine \(sm_90a\)"),
        ("head_dim: 64\n", fmhagen.SpecError, "given twice"),
    ],
)
def test_a_bundle_does_not_serve_a_spec_that_has_changed(bundled, edit, error, message):
    spec, bundle = bundled
    spec.write_text(SPEC + edit)
    with pytest.raises(error, match=message):
        fmhagen.load(spec, bundle)


def replacing(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "lost": Path.unlink,
    "a loop": lambda path: (path.unlink(), path.symlink_to(path.name)),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\xff"),
    "NUL in the header": replacing(b"Generated", b"Gener\0ted"),
    "header": replacing(b"Generated", b"Generates"),
    "docstring": replacing(b"Choices", b"Choicer"),
    "comment": replacing(b"# fmhagen's", b"# fmhagen'z"),
    "line end": replacing(b"\n", b"\r"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_module_is_refused_by_name_and_compiling_mends_it(bundled, damage, compilations):
    spec, bundle = bundled
    damage(next(bundle.glob("*.py")))
    with pytest.raises(fmhagen.KernelError, match=r"mine in the bundle .* is damaged"):
        fmhagen.load(spec, bundle)
    assert main(["compile", str(spec), "-o", str(bundle)]) == 0
    assert fmhagen.load(spec, bundle).name == "mine" and len(compilations) == 1


@pytest.mark.filterwarnings("error")
def test_a_bundle_outlives_an_upgrade_and_warns_only_if_its_kernel_differs(bundled, monkeypatch):
    spec, bundle = bundled
    old = fmhagen.load(spec, bundle).key
    monkeypatch.setattr(sources, "generator_digest", lambda: "a version that writes the same module")
    assert fmhagen.load(spec, bundle).key == old

    monkeypatch.setattr(sources, "generator_digest", lambda: "a version that writes another")
    for user in (rendered, build):
        monkeypatch.setattr(user, "render", lambda plan: render(plan) + "FASTER = True\n")
    with pytest.warns(UserWarning, match="mine in the bundle .* another version of fmhagen"):
        assert fmhagen.load(spec, bundle).key == old
    assert main(["compile", str(spec), "-o", str(bundle)]) == 0
    assert fmhagen.load(spec, bundle).key != old


def test_records_of_one_name_replace_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path / "used"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serving.record, ["mine.yaml"] * 24, "abc" * 8))
    recorded = {path.name: path.read_text() for path in (tmp_path / "used").iterdir()}
    assert (sorted(recorded), sorted(recorded.values())) == (["mine.yaml", "mine_2.yaml", "mine_3.yaml"], [*"abc"])


def test_a_record_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("FMHAGEN_RECORD", str(TOY))
    with pytest.raises(fmhagen.KernelError, match=r"cannot record toy\.py in FMHAGEN_RECORD's folder"):
        fmhagen.load(TOY)


def test_a_module_is_rendered_again_only_if_damaged_or_stale(tmp_path, monkeypatch):
    renders = []
    monkeypatch.setattr(rendered, "render", lambda plan: renders.append(plan) or render(plan))
    (tmp_path / "mine.yaml").write_text(SPEC)
    digest = module_of(tmp_path / "mine.yaml").digest

    def renders_after_a_load():
        assert serving.module_of(parse_document(SPEC, "mine.yaml")).digest == digest
        return len(renders)

    assert [renders_after_a_load(), renders_after_a_load()] == [1, 1]
    (kept,) = (tmp_path / "cache" / "modules").iterdir()
    for count, damaged in enumerate([kept.read_bytes()[:-20], b"\xff", b""], start=2):
        kept.write_bytes(damaged)
        assert [renders_after_a_load(), renders_after_a_load()] == [count, count]
    monkeypatch.setattr(sources, "generator_digest", lambda: "another version")
    assert renders_after_a_load() == 5


@pytest.mark.parametrize("terminal", [True, False])
def test_compile_draws_a_progress_bar_on_a_terminal_only(terminal, tmp_path, monkeypatch, capsys):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    assert main(["compile", "hd128_causal_sm90", str(TOY), "-o", str(tmp_path / "kernels")]) == 0
    assert ("2/2" in screen.getvalue(), bool(screen.getvalue())) == (terminal, terminal)
    assert len(capsys.readouterr().out.splitlines()) == len(Bundle(tmp_path / "kernels").entries()) == 2
