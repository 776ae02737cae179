import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp4gemm
from fp4gemm.nn.parallel import shares
from tests.nn.layers import relative

ROOT = Path(__file__).parents[2]
ON_CPUS = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
WORLDS = (2, 4, 8)
every_world = pytest.mark.parametrize("world", WORLDS)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each number of ranks, what each rank saw in each case of ranks.py."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.nn.ranks", folder, *map(str, WORLDS)]
    subprocess.run(command, check=True, env=ON_CPUS, timeout=600)
    return {world: [torch.load(folder / f"{world}-{rank}.pt") for rank in range(world)] for world in WORLDS}


@every_world
@pytest.mark.parametrize("precision", ["a16w4", "a4w4", "rotated a8w4"])
@pytest.mark.parametrize("case", ["mlp", "tensor experts", "replicated tokens"])
def test_uneven_shards_sum_to_one_ranks_result(seen, world, case, precision):
    results = [rank[f"{case} {precision}"] for rank in seen[world]]
    assert all(torch.equal(result["sharded"], results[0]["sharded"]) for result in results)
    # Each rank's part, and each step of their sum, is rounded to bf16.
    assert relative(results[0]["sharded"], results[0]["whole"]) < 2**-7


@every_world
@pytest.mark.parametrize("case", ["last columns", "last columns of experts", "bias once", "gathered"])
def test_uneven_shards_are_exact_where_one_rank_has_the_answer(seen, world, case):
    for rank in seen[world]:
        assert rank[case]["whole"].any() and torch.equal(rank[case]["sharded"], rank[case]["whole"])


@every_world
@pytest.mark.parametrize(
    "case", ["sharded tokens a16w4", "sharded tokens a4w4", "sharded tokens rotated a8w4", "one busy rank"]
)
def test_tokens_travel_to_their_experts_and_back(seen, world, case):
    for rank in seen[world]:
        sharded, whole = rank[case]["sharded"], rank[case]["whole"]
        assert sharded.shape == whole.shape
        assert not len(whole) or relative(sharded, whole) < 2**-7


@every_world
def test_ungated_experts_that_weigh_their_input_are_cut_too(seen, world):
    assert relative(seen[world][0]["ungated"]["sharded"], seen[world][0]["ungated"]["whole"]) < 2**-7


@every_world
def test_a_rank_with_no_tokens_takes_part(seen, world):
    assert seen[world][1]["sharded tokens a4w4"]["sharded"].shape == (0, 96)
    assert seen[world][0]["no rows"]["sharded"].shape == (0, 40)


@pytest.mark.parametrize("case", ["mlp a4w4", "tensor experts a4w4", "replicated tokens a4w4"])
def test_ranks_hold_one_copy_between_them(seen, case):
    assert sum(rank[case]["held"] for rank in seen[4]) == pytest.approx(1)


def test_ddp_averages_gradients_and_leaves_the_weights_packed(seen):
    for result in (rank["data parallel"] for rank in seen[2]):
        assert relative(result["sharded"], result["whole"]) < 2**-7 and result["packed"] == 2


def test_sharded_layers_compile_whole(seen):
    assert all(torch.equal(rank["compiled"]["sharded"], rank["compiled"]["whole"]) for rank in seen[2])


@pytest.mark.parametrize(
    "attempt, message",
    [
        ("too few blocks", "in_features is 32; cut in units of 32 it cannot go round 4 ranks"),
        ("not converted", "was given a Linear"),
        ("twice", "already sharded"),
        ("wrong width", "[..., 2880]"),
        ("gradient", "no gradients"),
    ],
)
def test_every_rank_refuses_what_cannot_be_done(seen, attempt, message):
    assert all(message in rank[attempt] for rank in seen[4])


def test_cuts_fall_on_blocks():
    assert [part.stop for part in shares("I", 2880, 4)] == [736, 1472, 2176, 2880]
    with pytest.raises(ValueError, match="multiple of 32"):
        fp4gemm.nn.RowParallel(unit=48)


# A gloo thread that is left over aborts only some runs, so this looks for the thread itself.
RUN_AND_LEAVE_NO_THREAD = """
import pathlib, runpy, sys
runpy.run_path(sys.argv.pop(), run_name="__main__")
threads = [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
assert "gloo" not in str(threads), threads
"""


@pytest.mark.slow
def test_the_example_starts_with_torchrun_and_ends_cleanly():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = [sys.executable, "-c", RUN_AND_LEAVE_NO_THREAD, ROOT / "examples/parallel_generate.py"]
    command = [*torchrun, "--nproc-per-node=2", "--no-python", *rank]
    output = subprocess.check_output(command, env=ON_CPUS, text=True, timeout=600)
    (percent,) = re.findall(r"on 2 ranks the logits differ from one rank's by ([\d.]+)%", output)
    assert float(percent) < 2
