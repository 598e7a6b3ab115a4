"""DDP and FSDP2 on two gloo processes. The budget is for each rank."""

import contextlib
import copy
import os
import subprocess
import sys

import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import remate.torch
from torch_checks import differences, was_recomputed
from torch_models import CLASSES, Branch, labels, tower

BUDGET = 6_000_000
CASES = ["ddp", "ddp with a break", "ddp in compile_step", "fsdp", "fsdp without sync"]


class Network(nn.Module):
    def __init__(self, *extra):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(tower(3), nn.Dropout(0.1)) for _ in range(3)))
        self.blocks[1][0][2].weight = self.blocks[1][0][0].weight
        self.head = nn.Sequential(*extra, nn.BatchNorm1d(64), nn.Linear(64, CLASSES))
        self.unused = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.blocks(x))


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@contextlib.contextmanager
def without_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def collectives_so_far():
    return distributed.group.WORLD._get_sequence_number_for_group()


def train(case, start, batch, budget):
    """Returns the peak, the number of collectives, the state and the plan."""
    model, planned = copy.deepcopy(start), None
    if case == "ddp with a break" and budget:  # before it is wrapped, for a change
        planned = remate.torch.limit_memory(model, budget)
    if case.startswith("ddp"):
        model = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if budget and case == "ddp in compile_step":
        planned = remate.torch.compile_step(model, cross_entropy, optimizer, budget)
    elif budget and not planned:
        planned = remate.torch.limit_memory(model, budget, optimizer=optimizer)

    def steps():
        for _ in range(3):
            if isinstance(planned, remate.torch.Step):
                planned(*batch)
                continue
            if case in ("ddp", "fsdp without sync"):
                with without_sync(model):
                    cross_entropy(model(batch[0]), batch[1]).backward()
            cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(distributed.get_rank())
    held = sum(local(each).nbytes for each in (*model.parameters(), *model.buffers(), *batch))
    if case.startswith("ddp"):
        held += sum(each.nbytes for each in model.parameters())  # its buckets
    before = collectives_so_far()
    peak = held + remate.torch.measure(steps).added_bytes
    state = [local(each) for each in model.state_dict().values()]
    return peak, collectives_so_far() - before, state, planned and planned.plan


def check_on_this_rank(case):
    torch.manual_seed(0)
    start = Network(*[Branch()] * (case == "ddp with a break"))
    torch.manual_seed(distributed.get_rank())
    batch = torch.randn(1536, 64), labels(1536)
    plain_peak, plain_collectives, expected, _ = train(case, start, batch, None)
    peak, collectives, state, plan = train(case, start, batch, BUDGET)
    assert peak <= BUDGET < plain_peak, (case, peak, plain_peak)
    assert was_recomputed(plan), case
    assert collectives == plain_collectives > 0, case
    assert differences(dict(enumerate(state)), dict(enumerate(expected))) == [], case
    assert not torch.equal(state[1], local(list(start.state_dict().values())[1])), case


def test_two_ranks(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--redirects=1", f"--log-dir={tmp_path}", __file__]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    first, second = (path.read_text() for path in sorted(tmp_path.rglob("stdout.log")))
    assert first.count("Remate plan") >= len(CASES)
    assert "Remate" not in second


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for name in CASES:
        check_on_this_rank(name)
    distributed.destroy_process_group()
