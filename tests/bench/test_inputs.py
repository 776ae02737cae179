"""Shapes as users give them, the operands drawn for them, and the check of a result."""

import pytest
import torch

from fp4gemm import GeGLU, LinearProblem, MoeProblem
from fp4gemm.tools.harness.cases import TOLERANCES, Case, WrongResultError, draw_routing
from fp4gemm.tools.harness.shapes import named_problems, read_shapes

GEMM_CSV = "M,N,K\n16,2112,7168\n4,2880,512\n"
GEMMS = [LinearProblem(16, 2112, 7168), LinearProblem(4, 2880, 512)]


def read(tmp_path, content):
    (tmp_path / "s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_shapes(tmp_path / "s.csv")


def test_typed_shapes():
    assert named_problems("16x2112x7168") == named_problems("16,2112,7168") == GEMMS[:1]
    assert named_problems("16x256x7168x257x9") == named_problems("moe")[:1]
    with pytest.raises(ValueError, match="16x2112 is not a shape"):
        named_problems("16x2112")


@pytest.mark.parametrize(
    "content",
    [
        GEMM_CSV * 2,
        GEMM_CSV.encode("utf-8-sig"),
        GEMM_CSV.replace("\n", "\r\n"),
        GEMM_CSV.replace(",", ";"),
        GEMM_CSV.replace(",", "\t"),
        GEMM_CSV.replace(",", " , ").lower(),
        "Shapes of our model\n\n" + GEMM_CSV.replace("\n", ",,\n") + ",,\n# 1,1,1\n",
        'note,K,N,M\n"decode, long",7168.0,2112,16\n,512,2.88E+03,"4"',
        'M,N,K,note\r\n16,2112,7168,"decode\r\n1,32,32\r\n# ""long"""\r\n4,2880,512,5" tall\r\n',
        '"Our, own,\nshapes"\n"Llama" and more\n'
        'M;"why,\nand when";N;K\n16; "a;\n";2112;7168\n4;b\u2028c\f;2880;512',
    ],
)
def test_a_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == GEMMS


def test_aiters_untuned_moe_csv(tmp_path):
    header = "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_type"
    row = "16,7168,256,257,9,ActivationType.Silu,torch.bfloat16,QuantType.per_1x32"
    assert read(tmp_path, f"{header}\n{row}\n") == [MoeProblem(16, 256, 7168, 257, 9)]


@pytest.mark.parametrize(
    ("column", "cell", "options"),
    [
        ("q_dtype_a", "torch.float4_e2m1fn_x2", {}),
        ("q_dtype_a", "torch.bfloat16", {"precision": "a16w4"}),
        ("q_dtype_a", "torch.float8_e4m3fn", {"precision": "a8w4"}),
        ("dtype", "torch.float16", {"dtype": torch.float16}),
        ("act_type", "ActivationType.Gelu", {"activation": GeGLU()}),
    ],
)
def test_aiters_columns_that_change_the_problem(tmp_path, column, cell, options):
    content = f"token,model_dim,inter_dim,expert,topk,{column}\n16,7168,256,257,9,{cell}\n"
    assert read(tmp_path, content) == [MoeProblem(16, 256, 7168, 257, 9, **options)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("16,2112,7168\n", "no header names the columns"),
        ("M,N,K\n", "no shapes"),
        ("M,N,K,q_dtype_a\n1,32,32,torch.float64\n", "s.csv:2: q_dtype_a is 'torch.float64'"),
        ("M,N,K,bias\n1,32,32,int8\n", "s.csv:2: unknown bias 'int8'"),
        ("M,N,K,rounding\n1,32,32,Rounding tie=away\n", "s.csv:2: rounding is 'Rounding tie=away'"),
        ("M,N,K\n1,1,32\n16,2112\n", "s.csv:3: K is ''"),
        ("M,N,K\n16,2,112,7,168\n", "s.csv:2: this line has 5 values"),
        ("M;N;K\n16;2.112;7168\n", "s.csv:2: N is '2.112'"),
        ("M;N;K;note\n16;2,112;7168;\n", "s.csv:2: N is '2,112'"),
        ("M,N,K\n16,2112,48\n", "s.csv:2: K is 48; it must be a multiple of 32"),
        ("M,N,K\n#N/A,32,32\n1,32,32\n", "s.csv:2: M is '#N/A'"),
        ('M,N,K,note\n1,32,32,"a\nb"\n1,32,48,\n', "s.csv:4: K is 48"),
        ('M,N,K,note\n1,32,32,"a\n2,32,32,b\n', "s.csv:2: a quoted value does not end"),
        ('M,N,K,note\n1,32,32,"a\n2,32,32,"b\n', "s.csv:2: a quoted value does not end"),
        pytest.param("M,N,K\n1,32," + "x" * 100000, r"s.csv:2: K is 'x{1,400} \.\.\. x{1,400}'", id="long"),
        ("M,N,K,n\n1,2,32,4\n", "two columns for N"),
        (GEMM_CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_csv_names_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_routing_has_a_shared_expert_and_an_even_or_a_skewed_load():
    counts = {}
    for load in "even", "skewed":
        weights, ids = draw_routing(MoeProblem(4096, 32, 32, 33, 3), load, torch.Generator().manual_seed(0))
        assert (ids[:, -1] == 32).all() and (weights[:, -1] == 1).all() and (ids[:, 0] != ids[:, 1]).all()
        counts[load] = ids[:, :-1].flatten().bincount()
    assert counts["even"].max() < 1.5 * counts["even"].min()
    assert counts["skewed"].max() > 15 * counts["skewed"].min()


def test_an_expert_parallel_rank_gets_its_share_of_the_slots():
    _, ids = draw_routing(MoeProblem(4096, 32, 32, 3, 4), "even/8", torch.Generator().manual_seed(0))
    assert (ids < 3).float().mean() == pytest.approx(1 / 8, rel=0.1) and ids[0, 0] == 0


def test_the_floor_reads_only_the_experts_in_use():
    case = Case(MoeProblem(1, 32, 64, 8, 2), "cpu")
    assert case.bytes_to_read() == 64 * 2 + 2 * (3 * 32 * 64) * 17 // 32


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
@pytest.mark.parametrize("problem", [LinearProblem(64, 256, 128), MoeProblem(64, 64, 256, 5, 3)])
def test_the_check_passes_the_definition_and_fails_one_bad_element(problem, precision):
    case = Case(problem, "cpu")
    assert case.check(precision, None).overall < 2e-3
    result = case.run(case.x, precision, None)
    result[63, result[63].abs().argmin()] += result.std() / 2
    with pytest.raises(WrongResultError, match="worst element"):
        case.compare(result, precision, TOLERANCES[problem.op])
