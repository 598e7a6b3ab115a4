"""Captures real training steps on the meta device, as a folder for the planner's benchmark."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from published_models import PUBLISHED, published_model

import remate.torch

IMAGE_MODELS = ("resnet152", "densenet121", "mobilenet_v2", "vgg16", "vit_b_16", "convnext_base")
SHARES = (0.75, 0.5, 0.25)  # of the way from the smallest budget to the plain peak


def graphs() -> Iterator[tuple[str, remate.Graph]]:
    images, labels = torch.empty(32, 3, 224, 224, device="meta"), torch.zeros(32, dtype=torch.int64)
    for name in IMAGE_MODELS:
        with torch.device("meta"):
            model = torchvision.models.get_model(name)
        yield name, remate.torch.capture(model, torch.nn.functional.cross_entropy, images, labels)
    for name in ("Llama 3.1 8B", "Qwen2.5 0.5B", "BERT large"):
        with torch.device("meta"):
            model = published_model(name, has_lora=False)
        ids = torch.zeros(PUBLISHED[name].batch, dtype=torch.int64)
        yield name, remate.torch.capture(model, None, input_ids=ids, labels=ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, graph in graphs():
        graph.save(folder / f"{name}.json.gz")
        smallest = remate.plan(graph, "min").budget_bytes
        for share in SHARES:
            budget = smallest + int(share * (graph.plain_peak_bytes - smallest))
            rows.append({"graph": name, "budget_bytes": budget, "at_most": math.inf})
    (folder / "targets.json").write_text(json.dumps({"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
