import pytest
import torch

from fp4gemm.tools.harness import timing


class QueueModel:
    """A host clock and a GPU that runs what is queued in order. Times are in microseconds."""

    def __init__(self, monkeypatch):
        self.host = self.gpu = 0.0
        self.cold = False
        self.launches = 0
        model = self

        class Event:
            def __init__(self, enable_timing):
                pass

            def record(self):
                self.at = model.queue(0)

            def query(self):
                return self.at <= model.host

            def elapsed_time(self, end):
                return (end.at - self.at) / 1e3

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.queue(cycles / 2000))
        monkeypatch.setattr(timing, "_cache_filler", lambda device: self)

    def queue(self, us):
        self.launches += us > 0
        self.gpu = max(self.gpu, self.host) + us
        return self.gpu

    def synchronize(self):
        self.host = max(self.host, self.gpu)

    def zero_(self):
        self.queue(90)
        self.cold = True

    def launch(self, host_us):
        self.host += host_us
        self.queue(7 if self.cold else 3)
        self.cold = False


@pytest.mark.parametrize("host_us", [20, 1000])
def test_the_cold_kernel_is_timed_without_its_host_work(monkeypatch, host_us):
    model = QueueModel(monkeypatch)
    assert timing.time_cold(lambda: model.launch(host_us), pause_us=100) == pytest.approx(7)


@pytest.mark.parametrize("kernels", [1, 2, 3, 4])
def test_repeats_follow_each_number_of_launches_modulo_4_equally_often(monkeypatch, kernels):
    model, phases = QueueModel(monkeypatch), []

    def call():
        phases.append(model.launches % 4)
        for _ in range(kernels):
            model.launch(1)

    timing.time_cold(call, 8)
    assert sorted(phases[-8:]) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_call_that_waits_for_the_gpu_is_timed_with_its_host_work(monkeypatch):
    model = QueueModel(monkeypatch)
    assert timing.time_cold(lambda: (model.synchronize(), model.launch(20))) == pytest.approx(27)


@pytest.mark.gpu
def test_the_sort_and_sum_round_the_peers_gemms():
    from fp4gemm.tools.bench.glue import SlotSorter, weighted_sum

    weights, ids = torch.rand(300, 17, device="cuda").topk(9)
    order, tile_experts, total = SlotSorter(2700, 18, 48, ids.device)(ids.int())
    groups = [(ids.flatten() == expert).nonzero().flatten().tolist() for expert in range(18)]
    groups = [group + [2700] * (-len(group) % 48) for group in groups]
    assert order[:total].tolist() == [slot for group in groups for slot in group]
    assert tile_experts[: total // 48].tolist() == [e for e, group in enumerate(groups) for _ in group[::48]]
    outputs = torch.randn(300, 9, 1500, device="cuda")
    torch.testing.assert_close(
        weighted_sum(outputs.flatten(0, 1), weights), (outputs * weights[..., None]).sum(1)
    )
