"""Offloaded tensors are whole wherever they are looked at, and no mishap loses one."""

import contextlib
import copy
import errno
import gc
import io
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from remate.torch import compile_step, limit_memory
from test_isolation import Interrupter
from torch_checks import any_device, cross_entropy, differences, on_device, size_of
from torch_loops import descend
from torch_models import DEVICE
from torch_offload import (
    OffloadedTraining,
    away_bytes,
    classify,
    compare_offloaded,
    compare_perceptron,
    needs_offload,
    place,
    predict,
    wide_llama,
    wide_perceptron,
)

pytestmark = needs_offload


def open_files(folder):
    links = (Path(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return [link for link in links if link.exists() and str(folder) in str(link.readlink())]


def trainings(count=2):
    model, batch = wide_perceptron()
    return [
        OffloadedTraining([model], batch, descend(classify), torch.optim.AdamW)
        for _ in range(count)
    ]


@any_device
def test_saving_copying_evaluation_and_generation_see_whole_weights(tmp_path):
    model, (ids,) = wide_llama()
    plain, ours = compare_offloaded(tmp_path, [model], (ids,), descend(predict), 0.5)
    theirs, model, ids = plain.models[0].eval(), ours.models[0].eval(), on_device(ids)
    assert away_bytes([*model.parameters()]) > 0

    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"remate" not in saved.getvalue()
    model.save_pretrained(tmp_path / "saved")
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        type(model).from_pretrained(tmp_path / "saved").to(DEVICE),
    ):
        assert differences(other.state_dict(), theirs.state_dict()) == []
    with torch.no_grad():
        assert torch.equal(model(ids).logits, theirs(ids).logits)
    texts = [each.generate(ids, max_new_tokens=4, do_sample=False) for each in (model, theirs)]
    assert torch.equal(*texts)
    assert away_bytes([*model.parameters()]) > 0


@any_device
def test_a_trainer_saves_and_resumes(tmp_path):
    wide_llama()[0].save_pretrained(tmp_path / "start")
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(200, (16, 32))]

    def train(name, *, is_limited, checkpoint=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start").to(DEVICE)
        budget = 2 * size_of([*model.parameters()])
        limit = is_limited and limit_memory(model, budget, offload=place(tmp_path))
        settings = {"per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / name, use_cpu=DEVICE == "cpu", disable_tqdm=True, **settings
        )
        transformers.Trainer(model, arguments, train_dataset=examples).train(checkpoint)
        assert not limit or limit.plan.stored_bytes > 0
        return model.state_dict()

    expected = train("plain", is_limited=False)
    assert differences(train("ours", is_limited=True), expected) == []
    halfway = str(tmp_path / "ours" / "checkpoint-2")
    assert differences(train("resumed", is_limited=True, checkpoint=halfway), expected) == []


@any_device
def test_state_that_is_loaded_later_is_used_and_moved_out(tmp_path):
    plain, ours = compare_perceptron(tmp_path)
    plain.run()
    ours.models[0].load_state_dict(plain.models[0].state_dict())
    ours.optimizers[0].load_state_dict(copy.deepcopy(plain.optimizers[0].state_dict()))
    for each in (plain, ours):
        torch.manual_seed(2)
        each._step_once()
    assert differences(ours.run(is_within_budget=True).result, plain.run().result) == []


@any_device
def test_remove_brings_everything_back_and_closes_the_file(tmp_path):
    plain, ours = compare_perceptron(tmp_path)
    ours.limit.remove()
    gc.collect()
    assert away_bytes(ours.residents()) == 0
    assert open_files(tmp_path) == []
    assert differences(ours.run().result, plain.run().result) == []


@any_device
def test_a_new_limit_takes_over_what_is_away(tmp_path):
    plain, ours = compare_perceptron(tmp_path)
    (other := tmp_path / "other").mkdir()
    ours.limit = limit_memory(ours.models, "5MiB", offload=place(other), verbose=0)
    assert differences(ours.run(is_within_budget=True).result, plain.run().result) == []
    ours.limit = limit_memory(ours.models, "1GiB", verbose=0)
    assert away_bytes(ours.residents()) == 0
    assert differences(ours.run().result, plain.run().result) == []


def test_a_weight_that_numpy_points_to_stays_where_it_is(tmp_path, capsys):
    (ours,) = trainings(1)
    weight = ours.models[0][0][0].weight
    array = weight.detach().numpy()
    ours.limit = limit_memory(ours.models, "6MiB", offload=tmp_path)
    later = ours.models[0][1][0].weight.detach().numpy()
    ours.run(is_within_budget=True)
    ours.limit.remove()
    assert "'0.0.weight' is not offloaded" in capsys.readouterr().out
    assert torch.equal(torch.tensor(array), weight)
    assert torch.equal(torch.tensor(later), ours.models[0][1][0].weight)


def test_the_file_is_private_nameless_and_dies_with_the_model(tmp_path):
    ours = compare_perceptron(tmp_path)[1]
    (file,) = open_files(tmp_path)
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.stat().st_size > size_of(ours.residents()) / 2
    assert list(tmp_path.iterdir()) == []
    del ours
    gc.collect()
    torch.nn.Identity()(0)  # the hooks go with the next call of any module
    gc.collect()
    assert open_files(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"offload": "missing"}, FileNotFoundError, "offload folder 'missing'"),
        ({"offload": __file__}, NotADirectoryError, "offload folder"),
        ({"offload": True}, TypeError, '"cpu" or a folder'),
        ({"offload": ""}, TypeError, '"cpu" or a folder'),
        ({"offload": "cpu"}, ValueError, "On the CPU, give a folder"),
        ({"offload": ".", "backend": "inductor"}, ValueError, 'backend="eager"'),
    ],
)
def test_a_bad_place_is_refused_at_once(options, error, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (ours,) = trainings(1)
    with pytest.raises(error, match=words):
        limit_memory(ours.models, "5MiB", **options)
    with pytest.raises(error, match=words):
        compile_step(*ours.models, cross_entropy, *ours.optimizers, "5MiB", **options)


@contextlib.contextmanager
def disk_of(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [2**20, 5 * 2**20], ids=["for no weights", "for no state"])
def test_a_full_disk_is_an_error_before_any_weight_changes(room, tmp_path):
    plain, ours = trainings()
    before = copy.deepcopy(ours.models[0].state_dict())

    def begin():
        ours.limit = limit_memory(ours.models, "5MiB", offload=tmp_path, verbose=0)
        ours._step_once()

    with disk_of(room), pytest.raises(OSError, match=r"cannot store .* offload folder") as error:
        begin()
    assert error.value.errno == errno.EFBIG
    assert differences(ours.models[0].state_dict(), before) == []
    ours.optimizers[0].zero_grad()
    assert differences(ours.run(ours.limit is not None).result, plain.run().result) == []


def test_an_interrupt_loses_no_weight_and_the_next_step_is_right(tmp_path):
    plain, ours = trainings()
    ours.limit = limit_memory(ours.models, "5MiB", offload=tmp_path, verbose=0)
    ours.run()
    calls = Interrupter().run(ours._step_once)
    for at in random.Random(0).sample(range(1, int(0.95 * calls)), 30):
        before = copy.deepcopy(ours.models[0].state_dict())
        with pytest.raises(KeyboardInterrupt):
            Interrupter(at).run(ours._step_once)
        # An update may have been cut short, as it may be without Remate.
        for name, weight in ours.models[0].state_dict().items():
            assert (weight - before[name]).abs().max() < 0.01, at
        assert [len(each["params"]) for each in ours.optimizers[0].param_groups] == [len(before)]
        plain.models[0].load_state_dict(ours.models[0].state_dict())
        plain.optimizers[0].load_state_dict(copy.deepcopy(ours.optimizers[0].state_dict()))
        for each in (plain, ours):
            each.optimizers[0].zero_grad()
            torch.manual_seed(at)
            each._step_once()
        assert differences(ours.models[0].state_dict(), plain.models[0].state_dict()) == [], at
    ours.run(is_within_budget=True)


def test_a_forked_loader_leaves_the_weights_alone(tmp_path):
    plain, ours = compare_perceptron(tmp_path)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert sum(map(int, loader)) == 6
    assert differences(ours.run(is_within_budget=True).result, plain.run().result) == []


def test_a_forked_process_does_not_change_the_parents_weights(tmp_path):
    plain, ours = compare_perceptron(tmp_path)
    if (child := os.fork()) == 0:
        for weight in ours.models[0].parameters():
            weight.detach().numpy().fill(0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert differences(ours.models[0].state_dict(), plain.models[0].state_dict()) == []


@any_device
def test_an_update_in_a_hook_is_not_lost_to_a_store(tmp_path):
    def descend_now(weight):
        time.sleep(0.002)  # a store that has begun is then over
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    def train(budget):
        torch.manual_seed(0)
        model, (x, y) = on_device(wide_perceptron(rows=2048))
        for weight in model.to(DEVICE).parameters():
            weight.register_post_accumulate_grad_hook(descend_now)
        limit = budget and limit_memory(model, budget, optimizer="SGD", offload=place(tmp_path))
        for rows in (8, 8, 8, 512, 512, 1024, 1024):
            classify(model, x[:rows], y[:rows]).backward()
        assert not budget or limit.plan.loaded_bytes > 0
        return model.state_dict()

    assert differences(train("11MB"), train(None)) == []


def test_a_weight_that_is_shared_later_stays_shared(tmp_path):
    model, (x, y) = wide_perceptron(rows=1024)
    limit = limit_memory(model, "14MB", offload=tmp_path, verbose=0)
    first, second = (model[at][0].weight for at in (0, 1))
    for rows in (8, 8, 1024, 1024):
        classify(model, x[:rows], y[:rows]).backward()
        model.zero_grad()
        if rows == 8 and first.untyped_storage().resizable():  # the plan has brought it back
            array = first.detach().numpy()
            second.share_memory_()
    assert limit.plan.loaded_bytes > 0
    assert array.ctypes.data == first.data_ptr()
    assert second.is_shared()


@any_device
def test_a_backward_after_remove_works(tmp_path):
    plain, ours = trainings()
    limit = limit_memory(ours.models, "5MiB", offload=place(tmp_path), verbose=0)
    for each in (plain, ours):
        torch.manual_seed(0)
        loss = classify(*each.models, *each._batch)
        if each is ours:
            limit.remove()
        loss.backward()
        each.optimizers[0].step()
    assert differences(ours.models[0].state_dict(), plain.models[0].state_dict()) == []


CHILD = """
import os, sys, torch, remate.torch
torch.set_num_threads(1)
def train(model, budget, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    limit = remate.torch.limit_memory(model, budget, verbose=0, **options)
    for _ in range(3):
        model(torch.ones(8, model[0].in_features)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
def make(width, depth):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
train(make(128, 4), "min", offload=sys.argv[1])  # this loads the code
print("ready", flush=True)
input()
train(make(1024, 24), sys.argv[2], offload=None if sys.argv[2] == "min" else sys.argv[1])
os._exit(0)  # the libraries' destructors would page in much code
"""


def run_under_cap(folder, budget, room):
    """Kills it, as a container would, once it has grown by that much."""

    def highest():
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        return sum(1024 * int(each.split()[1]) for each in lines if each.startswith("VmHWM"))

    command = [sys.executable, "-c", CHILD, folder, budget]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"ready\n"
        cap = highest() + room
        child.stdin.write(b"\n")
        child.stdin.flush()
        while child.poll() is None:
            if highest() > cap:
                child.kill()
            time.sleep(0.005)
    return child.returncode


def test_a_model_that_is_killed_at_min_trains_under_that_cap_with_offload(tmp_path):
    """Its weights take 96 MiB, and so do the gradients. AdamW takes 192."""
    assert run_under_cap(tmp_path, "min", 180 * 2**20) == -signal.SIGKILL
    assert run_under_cap(tmp_path, "140MiB", 180 * 2**20) == 0
    assert list(tmp_path.iterdir()) == []
