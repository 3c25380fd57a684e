"""`fmhagen explain`: its text, JSON, picture, layouts and estimate."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fmhagen.cli import main
from fmhagen.codegen.emit.build import module_text, programs_in
from fmhagen.codegen.report.explain import describe
from fmhagen.loading.sources import shipped_specs
from fmhagen.workbench.resources import resources

SVG = "{http://www.w3.org/2000/svg}"
PINNED = "tiler: {q: 128, kv: 128%s}\ntmem: {s: {at: 0, stages: 1}, p: {at: 32, reuses: s}, o: {at: 128}}"


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arch, head_dim, more="", *flags, name="spec.yaml"):
        Path(name).write_text(f"arch: {arch}\ndtype: bf16\nhead_dim: {head_dim}\n{more}")
        assert main(["explain", name, *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


@pytest.mark.parametrize(
    ("head_dim", "tiler", "used", "allocated"),
    [(64, "", 192, 256), (128, "", 256, 256), (256, "", 384, 512), (512, ", v: 256", 384, 512)],
)
def test_column_budgets(explain, head_dim, tiler, used, allocated):
    tmem = explain("sm_100a", head_dim, PINNED % tiler, "--json")["tmem"]
    assert (tmem["columns_used"], tmem["columns_allocated"]) == (used, allocated)
    spans = {region["name"]: (region["start"], region["end"]) for region in tmem["regions"]}
    assert spans == {"s": (0, 128), "p": (32, 96), "o": (128, used)}
    assert f"TMEM columns: {used} used, {allocated} allocated" in explain("sm_100a", head_dim, PINNED % tiler)


def assert_agrees_and_fits(spec, capsys, tmp_path):
    assert main(["explain", str(spec), "--json", "--svg", str(tmp_path / "plan.svg")]) == 0
    forward = json.loads(capsys.readouterr().out)
    assert (forward["tmem"]["columns_used"] > 0) == (forward["arch"] == "sm_100a")
    picture = ElementTree.parse(tmp_path / "plan.svg").getroot()
    texts = [text.text for text in picture.iter(f"{SVG}text")]
    for box in picture.find(f"{SVG}g").iter(f"{SVG}rect"):
        assert 0 <= float(box.get("x")) <= float(box.get("x")) + float(box.get("width")) <= 912.2

    for program, plan in zip(programs_in(spec), filter(None, [forward, forward["backward"]]), strict=True):
        module = module_text(spec, program.direction)
        assert re.search(rf"^SMEM_BYTES = {plan['smem']['bytes']}$", module, re.MULTILINE)
        assert re.search(rf"^TILE_Q = {plan['tiler']['q']}\b", module, re.MULTILINE)
        assert describe(program) in module

        listed = resources(module)
        assert listed["SMEM bytes"].startswith(f"{plan['smem']['bytes']} used")
        assert all(f"{role['registers']} registers" in listed[f"{role['name']} role"] for role in plan["roles"])
        assert all(listed[f"{c['name']} channel"].startswith(f"{c['stages']} slot") for c in plan["channels"])

        assert {role["name"] for role in plan["roles"]} <= set(texts)
        assert all(any(text.startswith(f"{c['name']}: {c['stages']} slot") for text in texts) for c in plan["channels"])


@pytest.mark.parametrize("name", shipped_specs())
def test_a_shipped_plan_agrees_with_its_module_and_fits_its_picture(name, capsys, tmp_path):
    assert_agrees_and_fits(shipped_specs()[name], capsys, tmp_path)


@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, "when a call asks"), (512, "always")])
def test_a_backward_follows_its_forward_with_its_own_choices(explain, head_dim, deterministic, capsys, tmp_path):
    alone, both = (explain("sm_90a", head_dim, more) for more in ("", "backward: true"))
    assert both.startswith(f"{alone}\n\nAttention backward for sm_90a")
    choices = both.rpartition("Choices\n")[2].partition("\n\n")[0]
    assert re.fullmatch(rf" +tile .*\n +deterministic +{deterministic}", choices)
    assert "Estimate: a backward step is bound by " in both
    assert_agrees_and_fits(Path("spec.yaml"), capsys, tmp_path)


def test_the_picture_draws_tmem_to_scale(explain):
    explain("sm_100a", 64, PINNED % "", "--svg", "plan.svg")
    whole, *regions = list(ElementTree.parse("plan.svg").find(f"{SVG}g").iter(f"{SVG}rect"))[:4]
    column = float(whole.get("width")) / 512
    spans = [tuple(round(float(box.get(side)) / column) for side in ("x", "width")) for box in regions]
    assert spans == [(0, 128), (128, 64), (32, 64)]


def test_a_file_name_stays_text_in_the_picture(explain):
    name = '<script>&x; "]]> --> \x1b'
    explain("sm_90a", 64, "", "--svg", "plan.svg", name=f"{name}.yaml")
    picture = ElementTree.parse("plan.svg").getroot()
    assert {element.tag.removeprefix(SVG) for element in picture.iter()} == {"svg", "g", "rect", "text", "path"}
    assert next(picture.iter(f"{SVG}text")).text == name.replace("\x1b", "?")


def test_a_picture_replaces_only_a_picture(explain, capsys):
    for _ in range(2):
        explain("sm_90a", 64, "", "--svg", "plan.svg")
    assert main(["explain", "spec.yaml", "--svg", "spec.yaml"]) == 1
    assert capsys.readouterr().err == "spec.yaml: error: it exists and was not drawn by fmhagen; name another file\n"
    assert Path("spec.yaml").read_text().startswith("arch")


@pytest.mark.parametrize(
    ("arch", "head_dim", "more", "sizes"),
    [
        ("sm_100a", 64, PINNED % "", [("tmem", 128), ("tmem", 64), ("tmem", 64)]),
        ("sm_100a", 512, "tiler: {kv: 64}", [("tmem", 64), ("tmem", 32), ("tmem", 256)]),
        ("sm_100a", 128, "operands: {p: smem}", [("tmem", 128), ("smem", 32768), ("tmem", 128)]),
        ("sm_100a", 256, "tiler: {q: 64}", [("tmem", 64), ("smem", 16384), ("tmem", 128)]),
        ("sm_90a", 256, "tiler: {kv: 80}", [("rmem", 40), ("rmem", 20), ("rmem", 128)]),
        ("sm_90a", 512, "", [("rmem", 32), ("smem", 8192), ("rmem", 128)]),
    ],
)
def test_the_dsls_fragments_have_the_sizes_of_the_plans_regions(explain, arch, head_dim, more, sizes):
    plan = explain(arch, head_dim, more, "--json", "--layouts")
    assert [(fragment["memory"], fragment["size"]) for fragment in plan["layouts"]] == sizes
    for name, (memory, size) in zip("spo", sizes, strict=True):
        assert memory == "rmem" or {region["name"]: region["size"] for region in plan[memory]["regions"]}[name] == size


@pytest.mark.parametrize(
    ("head_dim", "tiler", "registers"),
    [
        (128, "{q: 64}", {"S'": 32, "dP'": 32, "dV": 64, "dK": 64, "dQ": 32}),
        ("{qk: 192, v: 128}", "{kv: 256}", {"S": 128, "dP": 128, "dV": 64, "dK": 96, "dQ": 96}),
    ],
)
def test_the_backwards_fragments(explain, head_dim, tiler, registers):
    plan = explain("sm_90a", head_dim, f"backward: {{tiler: {tiler}}}", "--json", "--layouts")["backward"]
    assert {fragment["name"]: fragment["size"] for fragment in plan["layouts"]} == registers


def test_layouts_as_text(explain):
    text = explain("sm_100a", 64, PINNED % "", "--layouts")
    assert "P   128 x 128 bf16, 64 TMEM columns at [32, 96)\n        layout   ((128,16),1,8):((131072,1),0,16)" in text


def test_the_cycles_of_a_step(explain):
    choices = "tiler: {q: 128, kv: 128}\noperands: {q: smem, p: rmem}\nschedule: {cluster: 2}"
    tile = 128 * 128 * 2  # bytes of Q, K or V
    cycles = {
        "tensor cores": 4 * 128**3 // 4096,
        "exponentials": 128**2 // 16,
        "SMEM": (2 + 2 * 2 + 1) * tile // 128,  # K and V are written once and read by two teams; Q is read once
        "L2": 2 * tile // 2 // 64,
    }
    found = explain("sm_90a", 128, choices, "--json")["estimate"]
    assert found == {"cycles": cycles, "bounds": ["tensor cores"], "share_of_peak": 1}


@pytest.mark.parametrize(
    ("types", "products", "tiles_in_smem"),
    [
        ("kv_dtype: e5m2", 2, 2 * (1 + 1 + 2) + 2 * (2 * 2 + 1)),  # K and V land, are read, and are written wide
        ("kv_dtype: e4m3\nq_dtype: e4m3", 1.5, 1 + (1 + 1 + 2) + 2 * (1 + 2) + 1),  # Q and K stay narrow
    ],
)
def test_the_cycles_of_an_fp8_step(explain, types, products, tiles_in_smem):
    choices = "tiler: {q: 128, kv: 128}\noperands: {q: smem, p: rmem}\nschedule: {cluster: 1}"
    tile = 128 * 128  # bytes in FP8
    cycles = {
        "tensor cores": products * 2 * 128**3 // 4096,
        "exponentials": 128**2 // 16,
        "SMEM": tiles_in_smem * tile // 128,
        "L2": 2 * tile // 64,
    }
    assert explain("sm_90a", 128, f"{types}\n{choices}", "--json")["estimate"]["cycles"] == cycles


@pytest.mark.parametrize(("arch", "head_dim"), [("sm_90a", 128), ("sm_90a", 512), ("sm_100a", 128)])
def test_fp8_is_named_and_reviewed(explain, arch, head_dim, capsys, tmp_path):
    assert "K and V in e5m2." in explain(arch, head_dim, "kv_dtype: e5m2")
    wide = "fp16, and Q converted to it" if (arch, head_dim) == ("sm_90a", 128) else "bf16"
    assert resources(module_text(Path("spec.yaml")))["FP8"] == f"K and V widened to {wide}"
    plan = explain(arch, head_dim, "kv_dtype: e4m3\nq_dtype: e4m3", "--json", "--layouts")
    assert (plan["kv_dtype"], plan["q_dtype"], plan["layouts"][1]["dtype"]) == ("e4m3", "e4m3", "fp16")
    assert_agrees_and_fits(Path("spec.yaml"), capsys, tmp_path)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("decode: true", [(16, 32, "fp32", 16), (16, 32, "fp16", 8), (16, 128, "fp32", 64)]),
        ("q_dtype: e4m3", [(64, 128, "fp32", 64), (64, 128, "e4m3", 16), (64, 256, "fp32", 128)]),
    ],
)
def test_the_fragments_of_16_rows_and_of_p_in_fp8(explain, lines, expected):
    layouts = explain("sm_90a", 256, f"kv_dtype: e4m3\n{lines}", "--json", "--layouts")["layouts"]
    assert [(each["rows"], each["columns"], each["dtype"], each["size"]) for each in layouts] == expected


def test_the_cycles_of_a_fused_backward_step(explain):
    tile = 64 * 128 * 2  # bytes of Q, dO, dS, or a team's K or V; dQ is twice that
    operands = 2 * (2 + 2 + 1 + 1 + 2) * tile  # two teams read both sides of S, dP and dQ, and one of dV and dK
    cycles = {
        "tensor cores": 5 * 2 * 64 * 128 * 128 // 4096,
        "exponentials": 64 * 128 // 16,
        "SMEM": (operands + (2 + 1 + 2 * 2) * tile) // 128,  # Q, dO and dS are written, and dQ is written and read
        "L2": (2 + 2) * tile // 64,
    }
    assert explain("sm_90a", 128, "backward: {tiler: {q: 64}}", "--json")["backward"]["estimate"]["cycles"] == cycles


def test_the_cycles_of_a_stored_backward_step(explain):
    tile = 128 * 256 * 2  # bytes of Q, dO, P or dS; K and V are twice that
    loaded = 5 * (1 + 2) * tile
    cycles = {
        "tensor cores": 5 * 2 * 128 * 256 * 256 // 4096,
        "exponentials": 128 * 256 // 16,
        "SMEM": (loaded + 5 * (1 + 2 * 2) * tile + 2 * 2 * tile) // 128,  # P and dS are written and read
        "L2": (loaded + 2 * tile) // 64,
        "DRAM": round((2 + 3) * tile / 14),
    }
    assert explain("sm_90a", 256, "backward: {tiler: {kv: 256}}", "--json")["backward"]["estimate"]["cycles"] == cycles


@pytest.mark.parametrize(
    ("arch", "head_dim", "more", "unit"),
    [
        ("sm_90a", 128, "softmax: {softcap: 100}", "exponentials"),
        ("sm_90a", 128, "softmax: {score: tanh(score)}", "exponentials"),
        ("sm_90a", 512, "", "SMEM"),
        ("sm_90a", 128, "decode: true", "DRAM"),
        ("sm_100a", 64, "", "exponentials"),
    ],
)
def test_the_unit_that_bounds_a_step(explain, arch, head_dim, more, unit):
    assert f"Estimate: a KV step is bound by {unit}, at " in explain(arch, head_dim, more)


def test_v_is_loaded_again_only_where_blackwell_takes_it_in_slices(explain):
    def l2_cycles(arch, more=""):
        return explain(arch, 512, f"tiler: {{kv: 64}}\nschedule: {{cluster: 1}}\n{more}", "--json")["estimate"][
            "cycles"
        ]["L2"]

    assert l2_cycles("sm_100a", "operands: {v: k}") == l2_cycles("sm_100a") == 64 * (512 + 256) * 2 // 64
    assert l2_cycles("sm_90a", "operands: {v: k}") * 2 == l2_cycles("sm_90a")


@pytest.mark.parametrize("head_dim", [512, "{qk: 576, v: 512}"])
@pytest.mark.parametrize("more", ["", "operands: {v: k}", "decode: true", "schedule: {order: planned}"])
def test_above_256_columns_blackwell_makes_each_product_once(explain, head_dim, more):
    plan = explain("sm_100a", head_dim, more, "--json")
    scores, columns = plan["tiler"]["q"] * plan["tiler"]["kv"], sum(plan["head_dim"].values())
    assert plan["tiler"]["v"] == 512
    assert plan["estimate"]["cycles"]["tensor cores"] == 2 * scores * columns // 8192


def test_a_blackwell_backward_shows_its_tmem(explain):
    text = explain("sm_100a", 128, "backward: true", "--layouts")
    assert (
        re.search(r"p +\[32, 96\) +64 inside s\n", text)
        and "dQ  128 x 128 fp32, 128 TMEM columns at [128, 256)" in text
    )
    regions = explain("sm_100a", 512, "backward: true", "--json", "--layouts")["backward"]["tmem"]["regions"]
    assert {each["name"]: each["reuses"] for each in regions} == {"sums": None, "s": "sums", "dp": "sums"}


def test_the_estimate_counts_the_padding_of_a_head(explain):
    cycles = explain("sm_100a", 72, "tiler: {q: 128, kv: 128}", "--json")["estimate"]["cycles"]
    assert cycles["tensor cores"] == 2 * 128 * 128 * (80 + 80) // 8192


def test_p_inside_two_stages_of_s(explain):
    tmem = "tiler: {q: 128, kv: 128}\ntmem: {s: {at: 0, stages: 2}, p: {at: 64, reuses: s}, o: {at: 256}}"
    text = explain("sm_100a", 128, tmem)
    assert re.search(r"\n +s +mma -> softmax", text) and re.search(r"\n +p +\[64, 128\) and \[192, 256\)", text)
