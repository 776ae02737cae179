"""What can be known of the sm_90 kernels without a GPU."""

import itertools
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, SiTU, SwiGLU
from fp4gemm.backends.sm90.builders import compile_route
from fp4gemm.backends.sm90.compiler import compile_cubin
from fp4gemm.backends.sm90.geometry.chip import REGISTERS_PER_LANE
from fp4gemm.format.layouts import ceil_div

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
OPERANDS = {
    "E5M2": {},
    "E5M2.E4M3": {"precision": "a8w4", "rotation": 32},
    "BF16": {"precision": "a16w4"},
    "F32 ": {"precision": "a16w4", "dtype": torch.float16},  # the disassembly names no type for fp16
}

KIMI_K3 = SiTU(gate_limit=4, up_limit=25)


def dense(m, n, k, **options):
    return LinearProblem(m, n, k, layout="hopper", **options)


def disassembled(problem, route, tmp_path):
    choice = fp4gemm.resolve(problem, "sm_90", route=route)
    for name, cubin in compile_route(choice.route, problem, choice.config).items():
        (tmp_path / name).write_bytes(cubin)
        command = [CUOBJDUMP, "--dump-sass", "--dump-resource-usage", tmp_path / name]
        yield name, subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize(
    "route", ["split_k", "two_pass", "two_stage", Choice("two_stage", {"down": "rows"}), "per_slot"]
)
def test_wgmmas_have_their_type_and_overlap(route, operand, tmp_path):
    is_moe = route not in ("split_k", "two_pass")
    if is_moe:
        extras = {"gate_up_bias": torch.float32, "expert_map": torch.int64, "activation": SwiGLU(limit=7)}
        problem = MoeProblem(16, 256, 2880, 33, 9, layout="hopper", **extras, **OPERANDS[operand])
    else:
        problem = dense(16, 2113, 7200, bias=torch.float32, **OPERANDS[operand])
    gemms = [text for _, text in disassembled(problem, route, tmp_path) if "GMMA" in text]
    assert len(gemms) == 1 + is_moe
    for text in gemms:
        wgmmas = re.findall(r"[HQ]GMMA\.\S+ ", text)
        assert all(operand in wgmma for wgmma in wgmmas)
        # When ptxas gives up on overlapping them, it waits after each one.
        assert 4 * text.count("WARPGROUP.DEPBAR") <= len(wgmmas)


@pytest.mark.parametrize(
    ("problem", "route"),
    [
        (dense(4096, 8192, 8192), None),
        (dense(2049, 4096, 14336), Choice("two_pass", {"block_m": 208, "block_n": 128})),
        (dense(1024, 5120, 2880, precision="a16w4"), "one_pass"),
        (dense(513, 4096, 14336, precision="a16w4"), "one_pass"),
        (dense(2049, 5120, 2880, precision="a16w4"), Choice("one_pass", {"narrow": True})),
        (dense(513, 5120, 2880, precision="a16w4", dtype=torch.float16), "two_pass"),
        (MoeProblem(8192, 256, 7168, 257, 9, "a16w4", layout="hopper"), None),
        (MoeProblem(8192, 3072, 3584, 28, 8, "a8w4", layout="hopper", activation=KIMI_K3), None),
        (MoeProblem(8192, 2048, 7168, 32, 1, "a8w4", layout="hopper", sparsity=4, padded=True), None),
    ],
)
def test_the_rare_paths_cost_the_largest_tiles_nothing(problem, route, tmp_path):
    """Small changes to them have made ptxas serialise every wgmma, spill, or give up uniform registers."""
    gemms = [text for _, text in disassembled(problem, route, tmp_path) if "GMMA" in text]
    assert gemms
    for text in gemms:
        assert 4 * text.count("WARPGROUP.DEPBAR") <= len(re.findall(r"[HQ]GMMA\.", text))
        widths = 2 if isinstance(route, Choice) and route.config.get("narrow") else 1  # each has its own code
        assert text.count("R2UR") < 45 * widths and text.count("LDL") < 10


def early_problem(route):
    if route in ("direct", "split_k", "one_pass", "two_pass"):
        return dense(16, 2113, 1024, precision="a16w4", bias=torch.float32)
    return MoeProblem(16, 256, 2880, 33, 9, layout="hopper", expert_map=torch.int64)


@pytest.mark.parametrize("route", ["direct", "split_k", "one_pass", "two_pass", "two_stage"])
def test_a_calls_first_kernel_waits_before_it_loads(route, tmp_path):
    """It may start before the kernel ahead has ended, and ptxas takes read-only loads to be free to move."""
    _, text = next(disassembled(early_problem(route), route, tmp_path))
    before, after = text.split("ACQBULK")
    loads_or_trigger = r"\b(LDG|UBLKCP|UTMALDG|PREEXIT)\b"
    assert not re.search(loads_or_trigger, before) and re.search(loads_or_trigger, after)


def test_gate_up_fences_between_its_wait_and_starting_the_later_launches(tmp_path):
    """They read the sort's schedule before their own wait, which covers only the launch just ahead."""
    text = dict(disassembled(early_problem("two_stage"), "two_stage", tmp_path))["moe_gate_up"]
    assert re.findall(r"ACQBULK|MEMBAR\.ALL\.GPU|PREEXIT", text) == ["ACQBULK", "MEMBAR.ALL.GPU", "PREEXIT"]


@pytest.mark.parametrize(
    "route",
    [
        "direct",
        "split_k",
        "one_pass",
        "two_pass",
        "two_stage",
        Choice("two_stage", {"down": "rows"}),
        "per_slot",
    ],
)
def test_no_load_takes_its_data_to_be_read_only(route, tmp_path):
    """The kernel ahead may still be writing it."""
    for name, text in disassembled(early_problem(route), route, tmp_path):
        assert "LDG" in text and not re.search(r"LDG\S*\.CONSTANT", text), name


@pytest.mark.parametrize(
    "config",
    [
        {"block_m": 256, "block_n": 128},
        {"block_m": 96, "block_n": 192},
        {"block_m": 64, "block_n": 256},
        {"block_m": 128, "block_n": 64, "resident": 2, "steps": 1},
    ],
)
def test_a_kernel_starts_with_the_registers_that_its_warps_trade(config, tmp_path):
    """With fewer, the consumer warps would wait for ever for theirs."""
    text = dict(disassembled(dense(512, 8192, 8192), Choice("two_pass", config), tmp_path))["gemm"]
    warpgroups = (config["block_n"] // 64 + 1) * config.get("resident", 1)
    assert "USETMAXREG" in text
    assert int(re.search(r"REG:(\d+)", text)[1]) == REGISTERS_PER_LANE // warpgroups // 8 * 8


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
@pytest.mark.parametrize("route", [None, "direct", "split_k", "two_pass"])
def test_the_rule_fits_any_dense_shape(route, precision):
    for m, n, k in itertools.product((1, 7, 100, 5000), (1, 2880, 128256), (32, 2880, 28672, 1 << 16)):
        problem = dense(m, n, k, precision=precision)

        choice = fp4gemm.resolve(problem, "sm_90", route=route)
        assert choice.route in ("direct", "split_k", "one_pass", "two_pass")
        assert choice.form == "native"


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
def test_the_rule_fits_any_moe_shape(precision):
    for m, n, k, experts in itertools.product((1, 17, 300, 8192), (32, 256, 2880), (32, 7168), (4, 4096)):
        choice = fp4gemm.resolve(MoeProblem(m, n, k, experts, 4, precision, layout="hopper"), "sm_90")
        assert (choice.route, choice.form) == (
            "per_slot" if m == 1 and n * k < 2e7 else "two_stage",
            "native",
        )


def test_slots_that_do_not_fit_in_shared_memory_are_sorted_instead():
    problem = MoeProblem(1, 14336, 64, 8, 2, "a16w4", layout="hopper")
    assert fp4gemm.resolve(problem, "sm_90").route == "two_stage"
    with pytest.raises(ValueError, match="holds a token's slots in shared memory"):
        fp4gemm.resolve(problem, "sm_90", route="per_slot")


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
@pytest.mark.parametrize("m", [513, 1100, 2049, 2500, 4097])
def test_a_few_tokens_more_add_no_wave_of_wide_tiles(m, precision):
    """The SMs work in waves, so a call takes as long as its waves times its tile."""
    n = 4096
    config = fp4gemm.resolve(dense(m, n, 14336, precision=precision), "sm_90").config
    tile = config["block_m"] * config["block_n"] / config["splits"]
    blocks = ceil_div(m, config["block_m"]) * ceil_div(n, config["block_n"]) * config["splits"]
    assert ceil_div(blocks, 132) * 132 * tile < 1.2 * m * n


@pytest.mark.parametrize("layer", [(2880, 2880, 32, 4), (256, 7168, 257, 9), (2048, 7168, 33, 9)])
def test_many_tokens_store_rows_in_slabs_of_bounded_size(layer):
    few, many = (fp4gemm.resolve(MoeProblem(m, *layer, layout="hopper"), "sm_90").config for m in (200, 8192))
    assert (few["down"], many["down"]) == ("sums", "rows")
    assert 2 * 8192 * layer[3] * layer[1] / many["down_slabs"] <= 300e6


def test_the_options_of_an_earlier_release_get_todays_kernels():
    problem = MoeProblem(4096, 2048, 2048, 32, 4, "a16w4", layout="hopper")
    given = {
        "block_m": 160,
        "down_turns": 0,
        "down_steps": 4,
        "down_resident": 1,
        "sort_threads": 256,
        "prefetch_kb": 32,
    }
    old, new = (
        fp4gemm.resolve(problem, "sm_90", route=Choice("two_stage", config))
        for config in (given, {"block_m": 160, "down": "rows"})
    )
    assert old == new


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"down": "rows", "down_teams": 2}, "down_teams is an option of the down kernel 'sums'"),
        ({"down": "rows", "shared_sums": True}, "shared_sums is an option of"),
        ({"shared_sums": True, "chunk": 1024}, "shared memory"),
        ({"down": "rows", "overlap": True}, "overlap is an option of"),
        ({"up_resident": 2, "up_block_n": 64, "overlap": True}, "up_resident must be 1"),
        ({"down_turns": 1, "joint_sums": True}, "at least two down_turns"),
    ],
)
def test_an_impossible_moe_config_is_refused_with_its_reason(config, reason):
    with pytest.raises(ValueError, match=reason):
        route = Choice("two_stage", config)
        fp4gemm.resolve(MoeProblem(16, 256, 2880, 33, 9, layout="hopper"), "sm_90", route=route)


@pytest.mark.parametrize("m", [1, 16, 17, 255, 256, 257, 600])
def test_the_rule_keeps_few_tokens_sums_in_shared_memory_without_cutting_the_call(m):
    config = fp4gemm.resolve(
        MoeProblem(m, 256, 7168, 65, 9, layout="hopper"), "sm_90", route="two_stage"
    ).config
    assert config["shared_sums"] == (m <= 256)
    assert config["chunk"] >= m


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"block_n": 256, "groups_k": 2}, "8 consumer warpgroups"),
        ({"block_m": 256, "block_n": 256}, "registers"),
        ({"block_m": 128, "steps": 2, "stages": 32}, "shared memory"),
        ({"ahead": True, "stages": 1, "steps": 1}, "hold 2 at once"),
        ({"block_m": 8, "block_n": 64, "steps": 8}, "FP8 sums"),
        ({"block_m": 80, "block_n": 64, "resident": 4, "fp8": False}, "registers"),
    ],
)
def test_an_impossible_config_is_refused_with_its_reason(config, reason):
    with pytest.raises(ValueError, match=reason):
        fp4gemm.resolve(dense(64, 4096, 4096), "sm_90", route=Choice("two_pass", config))


def test_a_tile_of_one_token_still_needs_a_whole_wgmmas_registers():
    with pytest.raises(ValueError, match="34 registers a thread, and has 32"):
        route = Choice("split_k", {"block_m": 1, "block_n": 256, "groups_k": 1, "resident": 3})
        fp4gemm.resolve(dense(512, 4096, 512), "sm_90", route=route)


def test_a_compile_error_is_shown():
    with pytest.raises(RuntimeError, match=r"direct\.cu does not compile"):
        compile_cubin("direct", "")


def test_the_rules_work_does_not_grow_with_m():
    """A loop over M's tiles would not end."""
    assert fp4gemm.resolve(dense(2**60, 4096, 4096), "sm_90").route == "two_pass"
