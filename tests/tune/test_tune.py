import contextlib
import functools
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from fmhagen.cli import main, tune
from fmhagen.codegen.check import try_plan
from fmhagen.codegen.emit.build import plan_file
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.tune import track, worker
from fmhagen.tune.candidates import candidates, with_settings
from tests.support.fakes import TorchBackward
from tests.support.tune_fakes import ScriptedTrack

# Only the stage count is left open.
SPEC = """
arch: sm_90a
dtype: bf16
head_dim: 64
tiler: {q: 128, kv: 64}
operands: {q: smem, p: rmem}
schedule: {cluster: 1}
"""
TRAINED = SPEC + "backward: true\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text(SPEC)


@pytest.fixture
def scripted(monkeypatch):
    """Runs the command with a real worker process, on kernels that do what the script says."""

    def run(script, *arguments):
        keys = set()

        def ensure(bundle, target, within):
            if ScriptedTrack(script).fate(target) == "does not compile":
                raise KernelError("the DSL failed\nat length")
            keys.add(target.key)
            return SimpleNamespace(spill_bytes=0, lints="")

        monkeypatch.setattr(Bundle, "ensure", ensure)
        monkeypatch.setattr(Bundle, "entries", lambda bundle: keys)
        monkeypatch.setattr(tune, "_track", functools.partial(ScriptedTrack, script))
        return main(["tune", "spec.yaml", "--seq", "600", *arguments])

    return run


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_candidates_differ_in_how_and_never_in_what_they_compute(arch):
    values = {"arch": arch, "dtype": "fp16", "head_dim": 128, "mask": "causal", "tiler": {"kv": 64}}
    field = list(candidates("spec", values))
    assert field[0].program == try_plan(values)
    assert len({repr(candidate.plan) for candidate in field}) == len(field) > 40
    assert {(candidate.plan.attention, candidate.plan.tile_kv) for candidate in field} == {
        (field[0].plan.attention, 64)
    }
    assert all(len(one.settings) <= len(other.settings) for one, other in itertools.pairwise(field))
    assert len({candidate.target.key for candidate in field[:24]}) == 24


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_candidates_keep_their_fp8_types(arch):
    values = {"arch": arch, "dtype": "bf16", "head_dim": 128, "kv_dtype": "e4m3", "q_dtype": "e4m3"}
    field = list(itertools.islice(candidates("spec", values), 5))
    assert [each.target.module.interface.q_dtype for each in field] == ["e4m3"] * 5


@pytest.mark.parametrize("head_dim", [64, 512])
def test_the_backwards_candidates_leave_the_forward_and_the_keys_that_are_set(head_dim):
    values = {"arch": "sm_90a", "dtype": "bf16", "head_dim": head_dim, "backward": {"stages": 2}}
    field = list(candidates("spec", values, "backward"))
    assert field[0].program == try_plan(values, "backward")
    assert len({candidate.target.key for candidate in field}) == len(field) > 1
    assert {(each.target.module.name, each.plan.channel("step").stages) for each in field} == {("spec_backward", 2)}
    assert all(try_plan(with_settings(values, each.settings)) == try_plan(values) for each in field)


def test_for_decode_taller_tiles_come_last():
    field = itertools.islice(candidates("spec", {"arch": "sm_90a", "dtype": "bf16", "head_dim": 64, "decode": True}), 8)
    assert {candidate.plan.tile_q for candidate in field} == {64}


def test_list(capsys):
    assert main(["tune", "spec.yaml", "--list", "--limit", "2"]) == 0
    first, second, last = capsys.readouterr().out.splitlines()
    assert first.startswith("the spec as it is") and second.startswith("smem.kv.stages 2")
    assert last.startswith("2 of ") and last.endswith("legal plans; --limit takes more")


def test_the_winner_is_written_as_a_spec_that_builds(scripted, capsys):
    assert scripted({3: 80, 4: 90}) == 0
    assert "winner, which passed verify: smem.kv.stages 3, 1.250 times as fast" in capsys.readouterr().out
    text = Path("spec_tuned.yaml").read_text()
    assert text.startswith("# Tuned by fmhagen for a shape on a fake GPU: 80.0 us.\n")
    assert yaml.safe_load(text) == yaml.safe_load(SPEC) | {"smem": {"kv": {"stages": 3}}}
    assert plan_file(Path("spec_tuned.yaml")).main.channel("kv").stages == 3
    assert Path("spec.yaml").read_text() == SPEC

    assert scripted({3: 99.5}) == 0  # a gain within the noise
    assert yaml.safe_load(Path("spec_tuned.yaml").read_text()) == yaml.safe_load(SPEC)


def other_backward():
    """A plan whose stage count is not that of the planner's own."""
    given, *others = candidates("spec", yaml.safe_load(TRAINED), "backward")
    stages = given.plan.channel("step").stages
    return next(each for each in others if each.plan.channel("step").stages != stages)


def test_both_directions_winners_go_into_one_spec(scripted, capsys):
    Path("spec.yaml").write_text(TRAINED)
    other = other_backward()
    assert scripted({2: 80, f"backward {other.plan.channel('step').stages}": 200}, "--limit", "3") == 0
    assert f"backward winner, which passed verify: {other}, 1.500 times as fast" in capsys.readouterr().out
    tuned = Path("spec_tuned.yaml")
    assert tuned.read_text().startswith("# Tuned by fmhagen for a shape on a fake GPU: 80.0 us, backward 200.0 us.\n")
    assert plan_file(tuned).main.channel("kv").stages == 2
    assert plan_file(tuned, "backward") == other.program


def test_one_direction_alone(scripted, capsys):
    assert scripted({}, "--direction", "backward") == 1
    assert "spec.yaml: error: it has no backward to tune" in capsys.readouterr().err
    Path("spec.yaml").write_text(TRAINED)
    script = {2: 80, f"backward {other_backward().plan.channel('step').stages}": "is subtly wrong"}
    assert scripted(script, "--direction", "backward", "--limit", "3") == 0
    assert "FAILED: wrong result" in capsys.readouterr().out
    assert yaml.safe_load(Path("spec_tuned.yaml").read_text()) == yaml.safe_load(TRAINED)
    assert main(["tune", "spec.yaml", "--list", "--direction", "forward"]) == 0
    assert "backward" not in capsys.readouterr().out


def test_the_track_checks_and_times_a_whole_backward(monkeypatch):
    target = next(candidates("spec", yaml.safe_load(TRAINED), "backward")).target
    fake = TorchBackward(**target.module.interface.model_dump())
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(track, "suitable_gpus", lambda target: fake.kernel().sm_counts)
    monkeypatch.setattr(track, "load_target", lambda target, bundle: fake.kernel())
    monkeypatch.setattr(track, "_verify", lambda kernel, cases: [])
    monkeypatch.setattr(track.timing, "compare", lambda calls, method: {key: [*call()] for key, call in calls.items()})
    on_the_cpu = track.Track(target, Path(), seq=70, batch=2, heads=(4, 2))
    assert on_the_cpu.seconds([target], 1) == [["q", "k", "v"]]
    assert on_the_cpu.misses(target, every_case=False) == []
    on_the_cpu.given["lse"] += 0.1
    assert "d_q has relative error" in on_the_cpu.misses(target, every_case=False)[0]


@pytest.mark.parametrize(
    ("fates", "reasons"),
    [
        (("does not compile", "faults", "is wrong"), ("the DSL failed\n", "illegal memory access\n", "a miss\n")),
        (("crashes", "is subtly wrong", 95), ("crashed its process\n", "a miss\n")),
    ],
)
def test_candidates_that_fail_are_named_and_passed_over(scripted, capsys, fates, reasons):
    assert scripted(dict(zip((2, 3, 4), fates, strict=True)) | {6: 90}) == 0
    out = capsys.readouterr().out
    assert out.count("FAILED") == len(reasons) and all(reason in out for reason in reasons)
    assert plan_file(Path("spec_tuned.yaml")).main.channel("kv").stages == 6


def test_a_worker_that_hangs_is_replaced(monkeypatch):
    hanging, sound = (SimpleNamespace(module=SimpleNamespace(text=f"KV_STAGES = {n}")) for n in (2, 3))
    with contextlib.closing(worker.Worker(functools.partial(ScriptedTrack, {2: "hangs"}))) as track:
        track.start()
        with monkeypatch.context() as patch, pytest.raises(KernelError, match="hung"):
            patch.setattr(worker, "TIME_LIMIT", 0.1)
            track.call("misses", hanging, False)
        assert track.call("misses", sound, False) == []


def test_nothing_is_written_when_every_candidate_fails(scripted, capsys):
    assert scripted(dict.fromkeys(range(100), "is wrong")) == 1
    assert "no candidate compiled, ran and was right" in capsys.readouterr().err
    assert not Path("spec_tuned.yaml").exists()


def test_a_file_that_tune_did_not_write_is_kept(scripted, capsys):
    assert scripted({}, "-o", "spec.yaml") == 1
    assert "spec.yaml: error: it exists and was not written by `fmhagen tune`" in capsys.readouterr().err
    assert Path("spec.yaml").read_text() == SPEC


def test_a_bundle_compiled_apart_holds_what_the_timing_machine_asks_for(monkeypatch, capsys):
    assert main(["tune", "spec.yaml", "--compile-only"]) == 2
    assert main(["tune", "spec.yaml", "--seq", "600", "--bundle", "plans"]) == 1
    assert main(["tune", "spec.yaml", "--compile-only", "--bundle", "plans", "--limit", "1"]) == 0
    monkeypatch.setattr(tune, "_track", functools.partial(ScriptedTrack, {}))
    assert main(["tune", "spec.yaml", "--seq", "600", "--bundle", "plans", "--limit", "2"]) == 0
    out = capsys.readouterr().out
    assert "FAILED: it is not in the bundle" in out and "passed verify: the spec as it is" in out
