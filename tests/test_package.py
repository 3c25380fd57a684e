"""The rules on imports between the halves, and installs outside the checkout."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

import fmhagen
from fmhagen.cli import main
from tests.support import ROOT

HALVES = ("codegen", "generated", "runtime", "specs")
SPEC = "hd128_causal_sm90"
FORWARD_ONLY = "hd256_smemp_sm90"


def run(*command, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def imports_under(folder, but=None):
    """Every module that the folder's files import by an absolute name."""
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if but not in path.parts else ():
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return names


def within(names, *packages):
    return {name for name in names if any(f"{name}.".startswith(f"{package}.") for package in packages)}


def test_codegen_imports_neither_torch_nor_the_dsl_nor_the_runtime():
    names = imports_under("codegen", but="device")
    assert within(names, "torch", "cutlass", "cuda") == set()
    assert within(names, "fmhagen") == within(names, "fmhagen.codegen")


def test_runtime_imports_nothing_else_of_fmhagen():
    names = imports_under("runtime")
    assert within(names, "fmhagen") == within(names, "fmhagen.runtime")


def test_generated_modules_import_only_the_dsl_and_the_standard_library():
    names = imports_under("generated")
    assert names == within(names, "cutlass", "cuda", *sys.stdlib_module_names)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import fmhagen", "torch cutlass pydantic"),
        ("from fmhagen.cli import main; main(['build', 'specs', '--check'])", "torch cutlass"),
        ("import fmhagen.cli; fmhagen.cli._parser(fmhagen.cli.COMMANDS)", "torch cutlass"),
        ("import fmhagen; fmhagen.load", "cutlass elftools"),
    ],
)
def test_heavy_modules_are_imported_only_when_needed(code, absent):
    loaded = run(sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)").split()
    assert set(absent.split()) & set(loaded) == set()


def test_public_names():
    assert [getattr(fmhagen, name).__name__ for name in fmhagen.__all__] == fmhagen.__all__
    assert not hasattr(fmhagen, "lod")


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "checkout"
    for folder in ("fmhagen", *HALVES):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def sdist(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=checkout)
    return next(checkout.glob("dist/*.tar.gz"))


def git_url(checkout):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def files_of(package):
    walk = os.walk(package, followlinks=True)
    paths = (Path(folder, name) for folder, _, names in walk for name in names if "__pycache__" not in folder)
    return {path.relative_to(package) for path in paths}


@pytest.mark.parametrize("source", [wheel, sdist, git_url])
def test_installed_package_is_whole_and_builds_and_compiles(source, checkout, tmp_path):
    prefix = tmp_path / "venv"
    venv.create(prefix)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    # This lends it our dependencies. Their own .pth files are not run, so an editable fmhagen stays out of sight.
    (site / "lent.pth").write_text("\n".join(path for path in sys.path if "-packages" in path))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(prefix / "bin/python", "-m", "pip", "install", *offline, source(checkout), cwd=tmp_path)
    assert files_of(site / "fmhagen") == files_of(checkout / "fmhagen")

    project = tmp_path / "project"
    (project / "specs").mkdir(parents=True)
    shutil.copy(checkout / "specs" / f"{SPEC}.yaml", project / "specs")
    shutil.rmtree(checkout)
    run(prefix / "bin/fmhagen", "build", "specs", cwd=project)
    built = {path.name: path.read_text() for path in (project / "generated").iterdir()}
    assert built == {path.name: path.read_text() for path in (ROOT / "generated").glob(f"{SPEC}*.py")}
    if source is wheel:  # the others hold the same files
        assert "0 bytes of spills" in run(prefix / "bin/fmhagen", "compile", FORWARD_ONLY, "-o", "bundle", cwd=project)


def test_the_version_names_the_dsls_too(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert (
        capsys.readouterr().out == f"fmhagen {version('fmhagen')}, nvidia-cutlass-dsl {version('nvidia-cutlass-dsl')}\n"
    )
