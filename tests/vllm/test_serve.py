"""SmolLM2 from the hub, through `fp4gemm convert` and `vllm serve`."""

import json
import socket
import urllib.request

import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from fp4gemm.cli import app
from tests.vllm.checkpoints import load
from tests.vllm.servers import serving, wait_until_ready

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
# Straight to the server, whatever proxy the environment names.
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def test_a_converted_model_answers_a_chat_request(tmp_path):
    folder, log = tmp_path / "smollm2", tmp_path / "log"
    assert CliRunner().invoke(app, ["convert", NAME, str(folder)]).exit_code == 0
    body = {
        "messages": MESSAGES,
        "temperature": 0,
        "max_tokens": 7,
        "logprobs": True,
        "return_token_ids": True,
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(folder, f"--host 127.0.0.1 --port {port}", log) as server:
        wait_until_ready([server], [log])
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with fetch(request, timeout=300) as response:
            (choice,) = json.load(response)["choices"]
        processes = [server, *server.children(recursive=True)]
        hosts = {
            each.laddr.ip
            for process in processes
            for each in process.net_connections()
            if each.status == "LISTEN"
        }

    assert "Paris" in choice["message"]["content"]
    assert "fp4gemm runs 120 MXFP4 layers, in a16w4" in log.read_text()
    assert hosts == {"127.0.0.1"}
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    new = torch.tensor(choice["token_ids"])
    with torch.no_grad():
        logits = load(folder)(torch.tensor([prompt["input_ids"] + new.tolist()])).logits[
            0, -len(new) - 1 : -1
        ]
    expected = logits.float().log_softmax(-1).gather(1, new[:, None])[:, 0]
    served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    assert (served - expected).abs().max() < 0.1
