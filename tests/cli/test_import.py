"""`fp4gemm routes import`."""

from pathlib import Path

import pytest

import fp4gemm
from fp4gemm.routing.table.files import read_rows
from tests.cli.invoke import invoke

HEADER = "cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
COMMAND = "routes import tuned.csv -o overlay.yaml"


def line(m=2048, n=7168, k=2048, tile="64x128", split=0, us=6.8, units=256, kernel=None, wrong=0.0):
    name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile}"
    return f"{units},{m},{n},{k},21,{split},{us},{kernel or f'_ZN5aiter{len(name)}{name}E'},1.0,2.0,{wrong}"


def write(*lines, header=HEADER):
    Path("tuned.csv").write_text("\n".join([header, *lines, ""]))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_overlay_routes_each_shape_to_aiters_tile(monkeypatch):
    write(line(), line(m=4096, tile="32x256"))
    assert "wrote 2 rows to overlay.yaml, and left out 0" in invoke(COMMAND)
    assert {row.source for row in read_rows(Path("overlay.yaml"))} == {"published"}
    monkeypatch.setenv("FP4GEMM_ROUTES", str(Path("overlay.yaml").resolve()))
    for m, tile in (2048, "64x128"), (4096, "32x256"):
        problem = fp4gemm.LinearProblem(m, 7168, 2048, layout="aiter")
        assert fp4gemm.resolve(problem, "gfx950") == fp4gemm.Choice("hip_asm", {"tile": tile})


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (
            line(m=1, kernel="a4w4_blockscale_256x32x128x128_16x16_intrawave_v3"),
            "not one of aiter's ASM GEMMs",
        ),
        (line(m=1, kernel="_ZN5aiter44f4gemm_bf16_per1x32Fp4_noBpreShuffle_256x256E"), "not shuffled"),
        (line(m=1, tile="256x256", split=2), "splits K"),
        (line(m=1, units=304), "304 compute units"),
        (line(m=1, us=-1), "found no kernel"),
        (line(m=1, us="inf"), "found no kernel"),
        (line(m=1, wrong=0.5), "50% of its results wrong"),
        (line(m=1024, wrong="nan"), "its errRatio is nan"),
        (line(1, 1280, 8192, "32x128"), "which is estimated faster"),
        (line(16, 8192, 28672, "32x128"), "which is estimated faster"),
        (line(m=1, tile="48x128"), "no tile 48x128"),
        (line(k=2880), "need a multiple of 256"),
        (line(n=2112, tile="256x256"), "tile 256x256 needs a multiple of 256"),
        (line(m=1 << 20), "2 GiB"),
        (line(m=0), "M is 0"),
        (line(tile="32x128", us=9), "line 3 has the same shape"),
    ],
)
def test_a_line_that_gives_no_row_is_listed_with_the_reason(other, why):
    write(other, line())
    listed, summary, _ = invoke(COMMAND).splitlines()
    assert listed.startswith("tuned.csv:2: left out") and why in listed and summary.endswith("left out 1")
    assert [row.config for row in read_rows(Path("overlay.yaml"))] == [{"tile": "64x128"}]


def test_the_newer_form_names_its_architecture():
    write(f"gfx950,{line()}", f"gfx1250,{line(m=1)}", header=f"gfx,{HEADER}")
    assert "tuned.csv:3: left out 1x7168x2048: it was tuned for 'gfx1250'" in invoke(COMMAND)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", ", ") + "\n,,,\n",
        lambda text: text.replace(",2048,", ",2048.0,").replace(",21,0,", ",21.0,0.0,"),
        lambda text: text + text.splitlines()[0],
    ],
)
def test_a_file_as_people_save_it_gives_the_same_overlay(saved):
    write(line(), line(m=4096))
    invoke(COMMAND)
    clean = Path("overlay.yaml").read_bytes()
    Path("overlay.yaml").unlink()
    Path("tuned.csv").write_bytes(saved(Path("tuned.csv").read_text()).encode())
    invoke(COMMAND)
    assert Path("overlay.yaml").read_bytes() == clean


@pytest.mark.parametrize(
    ("lines", "header", "message"),
    [
        ([line(), line(m="many")], HEADER, "tuned.csv:3: M is 'many'"),
        ([line(), line(us="fast")], HEADER, "tuned.csv:3: us is 'fast'"),
        ([line(), line(split="")], HEADER, "tuned.csv:3: splitK is ''"),
        ([line(), line()[:40]], HEADER, "tuned.csv:3: this line has 8 values"),
        ([line() + ",1", line()], HEADER, "tuned.csv:2: this line has 12 values"),
        ([line(), '"' + line()], HEADER, "tuned.csv:3: a quoted value"),
        (["1,2,3"], "M,N,K", "the header has no column kernelName"),
        ([line()], line(), "no header names the columns M,N,K,kernelName,splitK"),
        (["16,7168,256,257,9,a,b"], "token,model_dim,inter_dim,expert,topk,kernelName1,us", "holds MoE rows"),
        ([], HEADER, "no shapes under the header"),
        ([line(units=80)], HEADER, "no line gives a row"),
    ],
)
def test_a_malformed_file_gets_its_line_and_no_output(lines, header, message):
    write(*lines, header=header)
    assert message in invoke(COMMAND, 1)
    assert [path.name for path in Path().iterdir()] == ["tuned.csv"]


def test_only_an_earlier_import_is_replaced_without_force():
    write(line())
    Path("overlay.yaml").write_text("version: 1  # mine\n")
    assert "--force replaces it" in invoke(COMMAND, 1) and "mine" in Path("overlay.yaml").read_text()
    invoke(f"{COMMAND} --force")
    write(line(), line(m=4096))
    invoke(COMMAND)
    assert len(read_rows(Path("overlay.yaml"))) == 2
