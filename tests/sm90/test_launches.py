"""What each launch is given, checked with no GPU against the `Arguments` that its kernel declares."""

import re
from types import SimpleNamespace

import pytest
import torch

from fp4gemm import LinearProblem, MoeProblem
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.sm90.compiler import SOURCES
from fp4gemm.backends.sm90.launchers import dense, moe_arguments, per_slot, two_stage
from fp4gemm.backends.sm90.routes import SM90
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearOperands, MoeOperands
from tests.contract.cases import normal, random_layer, random_weight
from tests.contract.probes import Allocations

HEADERS = "".join(path.read_text() for path in SOURCES.glob("*.cuh"))
M, N, K, EXPERTS, TOP_K = 300, 352, 1120, 5, 3


def words_of(struct, source):
    """The names of a struct's 64-bit words, with those of a struct inside it as `outer.inner`."""
    members = re.search(rf"struct {struct} {{\n(.*?)\n(}};|\n  DEVICE|\n  // .*?DEVICE)", source, re.DOTALL)[
        1
    ]
    for kind, pointer, names in re.findall(r"^  (?:const )?(\w+)(?:<\w+>)?(\*?) ([\w, ]+);", members, re.M):
        for name in names.split(", "):
            if kind == "TensorMap":
                yield from (f"{name}.{word}" for word in range(16))
                continue
            inner = [""] if pointer or kind == "i64" else [f".{word}" for word in words_of(kind, HEADERS)]
            yield from (name + word for word in inner)


@pytest.fixture
def record(monkeypatch):
    """Calls a route, and gives its launches. Each has its words by name, and its compiled constants."""
    launches = []

    def recording(spec, blocks):
        names = [*words_of("Arguments", (SOURCES / f"{spec.name}.cu").read_text())]
        constants = dict(re.findall(r"(\w+) = (?:Type::)?(\w+);", spec.config))
        constants = {name: int(value) if value.isdigit() else value for name, value in constants.items()}

        if "x.0" in names:  # the map's alignment pads the struct
            names += [f"padding.{word}" for word in range(-len(names) % 8)]

        def launch(*words):
            named = {name.removeprefix("inputs."): word for name, word in zip(names, words, strict=True)}
            launches.append(
                SimpleNamespace(
                    name=spec.name, starts_early=spec.starts_early, blocks=blocks, words=named, **constants
                )
            )

        return launch

    def record(name, problem, given, operands, out):
        route, target = SM90.find(problem.op, name), named_target("sm_90")
        with Allocations() as allocations:
            route.build(problem, target, **route.configure(given, problem, target))(operands, out)
        return launches, sum(allocations.sizes)

    for module in dense, per_slot, two_stage:
        monkeypatch.setattr(module, "Launch", recording)
    return record


def check_operands(launch, tensors, counts):
    expected = {name: tensor.data_ptr() for name, tensor in tensors.items()} | counts
    given = {name: word for name, word in launch.words.items() if name not in bytes_indexed(launch)}
    given = {name: word for name, word in given.items() if not name.startswith("partials.")}
    assert given.pop("prepared.rows", 0) % 8 == given.pop("down_tokens.rows", 0) % 8 == 0
    assert given == {name: expected[name] for name in given}, launch.name


def bytes_indexed(launch):
    """How far the kernel can index each scratch buffer, by the shapes that the headers give."""
    rows, fp8 = launch.words.get("prepared.rows", 0), getattr(launch, "OPERAND", "").startswith("e")
    k, slots = 128 * ceil_div(getattr(launch, "K", 0), 128), M * TOP_K
    sorted_rows = slots + 7 * EXPERTS  # each expert's start on a multiple of 8
    codes, inter = getattr(launch, "OPERAND", "") == "e5m2", 128 * ceil_div(N, 128)
    sizes = {
        "prepared.panels": rows * k * (1 if fp8 else 2),
        "prepared.factors": 4 * rows,
        "prepared.lifts": rows * k // 32 * fp8,
        "down_factors": 4 * sorted_rows,
        "down_tokens.panels": sorted_rows * inter * (1 if fp8 else 2),
        "down_tokens.factors": 4 * sorted_rows,
        "down_tokens.lifts": sorted_rows * inter // 32 * fp8,
        "schedule.totals": 8,
        "schedule.tiles": 8 * (slots // getattr(launch, "BLOCK_M", slots) + EXPERTS - 1),
        "schedule.row_tokens": 4 * sorted_rows,
        "schedule.row_weights": 4 * sorted_rows,
        "schedule.slot_rows": 8 * slots,
        "slot_rows": 8 * slots,
        "taken_jobs": 4 * launch.words.get("slabs", 0),
        "projected": 4 * slots * 2 * N,
        "schedule.progress.counters": 4 * (sorted_rows // 8 + 31),
        "intermediate.values": sorted_rows * (inter // 2 if codes else 2 * N),
        "intermediate.scales": sorted_rows * inter // 32 * codes,
    }
    if getattr(launch, "PREPARES", "") == "true":
        sizes["intermediate.values"] = 0
    if launch.name == "moe_down":
        sizes["sums"] = 4 * launch.N * (1 if launch.JOINT_SUMS == "true" else launch.TURNS) * M
    if "partials.rows" in launch.words:
        assert launch.words["partials.rows"] >= sorted_rows
        results = launch.words["partials.rows"] * launch.words["partials.columns"]
        fp32 = launch.FP32_PARTIALS == "true"
        sizes |= {
            "partials.values": results * (4 if fp32 else 2),
            "partials.scales": 0 if fp32 else results // 16,
        }
    return {name: size for name, size in sizes.items() if name in launch.words}


def check_scratch(launches, allocated):
    spans = {}
    for launch in launches:
        for name, size in bytes_indexed(launch).items():
            key = (
                launch.words[name],
                re.sub(r"^down_(tokens\.)?", "prepared.", name).removeprefix("schedule."),
            )
            spans[key] = max(size, spans.get(key, 0))
    ordered = sorted((start, start + size, name) for (start, name), size in spans.items() if size)
    limits = [start for start, _, _ in ordered[1:]] + [ordered[0][0] + allocated]
    assert [name for (_, end, name), limit in zip(ordered, limits, strict=True) if end > limit] == []


def same_buffers(first, second, prefix):
    return all(word == second.words[name] for name, word in first.words.items() if name.startswith(prefix))


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
@pytest.mark.parametrize("name", ["direct", "split_k", "two_pass"])
def test_a_dense_launch(record, name, precision):
    x, w, bias, out = normal(M, K), random_weight(N, K).with_layout("hopper"), normal(N), normal(M, N)
    problem = LinearProblem(M, N, K, precision, layout="hopper", bias=bias.dtype)
    launches, allocated = record(name, problem, {}, LinearOperands(x, w, bias), out)
    tensors = {
        "weights.pieces": w.data,
        "weights.rows": w.scales,
        "x": x,
        "x.values": x,
        "bias": bias,
        "y": out,
    }
    for launch in launches:
        check_operands(launch, tensors, {"tokens": M})
    if name == "two_pass":
        assert same_buffers(*launches, "prepared.")
        assert launches[1].words["prepared.rows"] >= ceil_div(M, launches[1].BLOCK_M) * launches[1].BLOCK_M
        check_scratch(launches, allocated)


@pytest.mark.parametrize(("narrow", "narrow_m", "narrow_columns"), [(False, 232, 0), (True, 208, 3)])
def test_one_pass_is_given_x_where_it_lies(record, monkeypatch, narrow, narrow_m, narrow_columns):
    monkeypatch.setattr(dense, "panel_map", lambda *shape: lambda address: [address, *shape, *[0] * 12])
    x, w, bias, out = normal(M, K), random_weight(N, K).with_layout("hopper"), normal(N), normal(M, N)
    problem = LinearProblem(M, N, K, "a16w4", layout="hopper", bias=bias.dtype)
    given = {"block_m": 232, "block_n": 128, "splits": 1, "narrow": narrow}
    (launch,), allocated = record("one_pass", problem, given, LinearOperands(x, w, bias), out)
    tensors = {"weights.pieces": w.data, "weights.rows": w.scales, "bias": bias, "y": out}
    counts = {name: 0 for name in launch.words if name.startswith(("x.", "narrow_x.", "padding."))}
    for name, tokens in ("x", 232), ("narrow_x", narrow_m):
        counts |= {f"{name}.{i}": word for i, word in enumerate((x.data_ptr(), M, K, tokens))}
    check_operands(launch, tensors, counts | {"tokens": M, "narrow_columns": narrow_columns})
    assert allocated == 0


def record_moe(record, name, given, precision):
    """The launches of a layer with every operand, once each has been checked against those."""
    x, *banks, weights, ids = random_layer(M, EXPERTS, K, N, TOP_K)
    banks, out = [bank.with_layout("hopper") for bank in banks], normal(M, K)
    biases, expert_map = (normal(EXPERTS, 2 * N), normal(EXPERTS, K)), torch.arange(7)
    problem = MoeProblem(M, N, K, EXPERTS, TOP_K, precision, layout="hopper")
    operands = MoeOperands(x, *banks, weights, ids, *biases, expert_map)
    launches, allocated = record(name, problem, given, operands, out)

    tensors = {"routing.ids": ids, "routing.weights": weights, "routing.expert_map": expert_map}
    tensors |= {"x": x, "x.values": x, "y": out}
    counts = {"tokens": M, "routing.map_length": 7, "routing.experts": EXPERTS, "routing.slots": M * TOP_K}
    for launch in launches:
        bank, bias = (part["down" in launch.name] for part in (banks, biases))
        own = {"weights.pieces": bank.data, "weights.rows": bank.scales, "bias": bias}
        check_operands(
            launch,
            tensors | own,
            counts | {name: launch.words.get(name) for name in ("late_blocks", "slabs")},
        )
    check_scratch(launches, allocated)
    return launches


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"block_m": 32},
        {"down": "rows", "down_slabs": 2},
        {"down": "rows", "fp32_partials": True},
        {"overlap": True, "joint_sums": True, "down_turns": 2, "prepare_sms": 3},
    ],
    ids=["sums", "small tiles", "rows", "fp32 rows", "overlap"],
)
def test_the_launches_of_two_stage(record, given, precision):
    sort, gate_up, *later = record_moe(record, "two_stage", given, precision)
    prepares, downs, sums = (
        [each for each in later if word in each.name] for word in ("prepare", "down", "sum")
    )
    assert len(prepares) == (precision != "a16w4" or "block_m" not in given)
    if "overlap" in given:  # Three SMs become two pairs.
        assert gate_up.blocks == 128 and prepares[0].blocks == 4 * prepares[0].RESIDENT_BLOCKS
        assert gate_up.words["late_blocks"] == gate_up.blocks - downs[0].blocks
    assert all(same_buffers(sort, launch, "schedule.") for launch in (gate_up, *prepares, *downs))
    assert same_buffers(sort, gate_up, "prepared.") and sort.words["prepared.rows"] >= M
    for down in downs:
        for prepare in prepares:
            assert same_buffers(gate_up, prepare, "intermediate.") and same_buffers(
                prepare, down, "prepared."
            )
        for word in "panels", "factors", "rows":
            assert gate_up.words[f"down_tokens.{word}"] == down.words[f"prepared.{word}"]
        assert sort.words["down_factors"] == down.words["prepared.factors"]
        assert down.words["prepared.rows"] >= M * TOP_K + 7 * EXPERTS
    if "down" in given:
        end = 0
        assert sort.words["slabs"] == len(downs)
        for slab, (down, summing) in enumerate(zip(downs, sums, strict=True)):
            assert down.words["taken_jobs"] == sort.words["taken_jobs"] + 4 * slab
            assert same_buffers(down, summing, "partials.") and down.words["partials.first_column"] == end
            assert summing.words["slot_rows"] == sort.words["schedule.slot_rows"]
            end += down.words["partials.columns"]
        assert len(downs) == given.get("down_slabs", 1) and K <= end < K + 128


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
def test_the_launches_of_per_slot(record, precision):
    gate_up, down = record_moe(record, "per_slot", {}, precision)
    assert same_buffers(gate_up, down, "projected")


def test_stream_order_covers_the_ids_that_per_slot_reads_before_its_wait(record):
    assert [each.starts_early for each in record_moe(record, "per_slot", {}, "a4w4")] == [False, True]


@pytest.mark.parametrize(
    "path", [*SOURCES.glob("moe_*.cu"), *SOURCES.glob("slot_*.cu")], ids=lambda path: path.stem
)
def test_a_record_has_the_members_of_its_kernels_struct(path):
    def members(record):
        for name, kind in record.__annotations__.items():
            yield from [name] if kind is int else (f"{name}.{inner}" for inner in members(kind))

    # A struct of one member is a plain word.
    in_c = [
        re.sub(r"^x\.values$", "x", name).removesuffix(".counters")
        for name in words_of("Arguments", path.read_text())
    ]
    assert [*members(getattr(moe_arguments, path.stem.title().replace("_", "")))] == in_c
