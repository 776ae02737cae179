"""`vllm serve` on two hosts, as docs/vllm.md starts it. Each is a network namespace that the test makes, and
a virtual cable between them is all that either can reach."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.vllm.checkpoints import TOLERANCE, gap, load, write
from tests.vllm.engines import NEW_TOKENS, ON_GPU, PROMPTS, two_ranks
from tests.vllm.servers import serving, wait_until_ready

ADDRESSES, CABLE = ("192.0.2.1", "192.0.2.2"), "cable"
# In a user namespace of its own, anybody may make networks.
NEW_USER = ["unshare", "--user", "--map-root-user"]


def on(host):
    return ["nsenter", f"--target={host.pid}", "--user", "--net", "--preserve-credentials"]


@contextmanager
def idling(command):
    """A process that holds the namespaces that the command makes, until its input closes."""
    with subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"\n")
        assert process.stdout.readline()
        yield process


@pytest.fixture
def hosts():
    if (tried := subprocess.run([*NEW_USER, "--net", "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine permits no namespaces: {tried.stderr}")
    with idling([*NEW_USER, "--net"]) as first, idling([*on(first), "unshare", "--net"]) as second:
        cable = f"ip link add {CABLE} type veth peer name {CABLE} netns {second.pid}"
        subprocess.run([*on(first), *cable.split()], check=True)
        for host, address in zip((first, second), ADDRESSES, strict=True):
            settings = f"address add {address}/24 dev {CABLE}\nlink set {CABLE} up\nlink set lo up\n"
            subprocess.run([*on(host), "ip", "-batch", "-"], input=settings, text=True, check=True)
        yield first, second


def bytes_received(host):
    (line,) = (line for line in Path(f"/proc/{host.pid}/net/dev").read_text().splitlines() if CABLE in line)
    return int(line.split()[1])


def ask(client, prompt, rank):
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    options |= {
        "logprobs": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    response = client.post(
        "/v1/completions", json={"prompt": prompt, **options}, headers={"X-data-parallel-rank": str(rank)}
    )
    assert response.is_success, response.text
    (choice,) = response.json()["choices"]
    steps = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
    logprobs = [step[str(token)]["logprob"] for step, token in steps] + choice["logprobs"]["token_logprobs"]
    return prompt + choice["token_ids"], logprobs


@two_ranks
def test_ranks_on_two_hosts_match(tmp_path, hosts):
    folder, socket = write(tmp_path / "model", "qwen3_moe", "compressed-tensors"), tmp_path / "api"
    shared = "--enable-expert-parallel --data-parallel-size 2 --data-parallel-size-local 1"
    shared += f" --data-parallel-address {ADDRESSES[0]} --data-parallel-rpc-port 13345 --skip-tokenizer-init"
    # A Unix socket lets the test reach the first host's server from outside.
    own_options = f"--uds {socket} --api-server-count 1", "--headless --data-parallel-start-rank 1"
    logs = [tmp_path / f"{address}.log" for address in ADDRESSES]

    with ExitStack() as stack:
        servers = []
        for rank, (host, own) in enumerate(zip(hosts, own_options, strict=True)):
            env = {"VLLM_HOST_IP": ADDRESSES[rank], "GLOO_SOCKET_IFNAME": CABLE, "NCCL_SOCKET_IFNAME": CABLE}
            env |= {"CUDA_VISIBLE_DEVICES": str(rank)} if ON_GPU else {}
            servers.append(stack.enter_context(serving(folder, f"{shared} {own}", logs[rank], on(host), env)))
        wait_until_ready(servers, logs)
        transport = httpx.HTTPTransport(uds=str(socket))
        client = stack.enter_context(httpx.Client(transport=transport, base_url="http://host", timeout=300))
        before = bytes_received(hosts[1])
        from_first = [ask(client, prompt, 0) for prompt in PROMPTS]
        crossed = bytes_received(hosts[1]) - before
        from_second = [ask(client, prompt, 1) for prompt in PROMPTS]

    model = load(folder)
    assert max(gap(from_first, model), gap(from_second, model)) < TOLERANCE["a16w4"]
    assert all("fp4gemm runs" in log.read_text() for log in logs)
    token_bytes = 2 * model.config.hidden_size * model.config.num_hidden_layers
    assert crossed > token_bytes * sum(map(len, PROMPTS)), "the tokens did not cross to the other host"
