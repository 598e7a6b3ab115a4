"""Finds the peak above the weights where logits set it, beside `gradient_checkpointing_enable()`.

It prints the figures in docs/benchmarks.md, and its exit status is 1 if a target is missed.
"""

import argparse
import functools
import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("REMATE_CACHE_DIR", "off")

import peft
import torch
import transformers
from language_models import without_module_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import remate.torch

MIB = 2**20
VOCABULARY = 49_152
SMALL = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS_8B, SHRINKAGE, CARD_BYTES = 32, 16, 24 * 2**30

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


def llama(**sizes: int) -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "num_attention_heads": 4} | sizes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))


def with_lora(model: Any, rank: int = 8) -> Any:
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")).train()


def own_loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids).loss


def chunked_loss(model: Any, ids: torch.Tensor, size: int = 256) -> torch.Tensor:
    """What a user of the flag writes by hand, so that the whole logits never exist."""
    inner = model.get_base_model()

    def part(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(inner.lm_head(hidden).float(), labels, reduction="sum")

    hidden, labels = inner.model(input_ids=ids).last_hidden_state[0, :-1], ids[0, 1:]
    chunks = zip(hidden.split(size), labels.split(size), strict=True)
    return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)


class Way:
    """Its peak is that of its first steps, above the weights and buffers."""

    def __init__(
        self, model: Any, tokens: int, loss: Loss = own_loss, steps: int = 2, **limit: Any
    ) -> None:
        self.model, self._loss, self._is_limited = model, loss, bool(limit)
        generator = torch.Generator().manual_seed(0)
        self._ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator)
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self.trained, lr=1e-4)
        if "room" in limit:
            limit["budget"] = limit.pop("room") + weight_bytes(model)
        if limit:
            remate.torch.limit_memory(model, verbose=0, **limit)
        else:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        gc.collect()
        self.peak = remate.torch.measure(lambda: [self.step() for _ in range(steps)]).added_bytes

    def _step(self) -> float:
        start = time.perf_counter()
        self._loss(self.model, self._ids).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return time.perf_counter() - start

    def step(self) -> float:
        return self._step() if self._is_limited else without_module_hooks()(self._step)()


def weight_bytes(model: Any) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def show(name: str, flag: Way, ours: Way, target: float, is_met: bool = True) -> bool:
    share = ours.peak / flag.peak
    is_met &= share <= target
    peaks = f"{flag.peak / MIB:.0f} | {ours.peak / MIB:.0f} | {share:.2f}"
    print(f"| {name} | {peaks} | {target} {'is met' if is_met else 'is MISSED'} |", flush=True)
    return is_met


def with_equal_bits(name: str, make: Callable[[], Any], target: float) -> bool:
    flag, ours = Way(make(), 1024), Way(make(), 1024, budget="min")
    return show(name, flag, ours, target, all(map(torch.equal, flag.trained, ours.trained)))


def lora(_rounds: int) -> bool:
    return with_equal_bits("LoRA, 1,024 tokens", lambda: with_lora(llama(**SMALL)), 0.4)


def qlora(_rounds: int) -> bool:
    def make(folder: str) -> Any:
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load = transformers.LlamaForCausalLM.from_pretrained
        return with_lora(load(folder, quantization_config=four_bits, device_map="cpu"))

    results = []
    for words in (VOCABULARY, 512):  # with few words the layers set the peak
        with tempfile.TemporaryDirectory() as folder:
            llama(**SMALL, vocab_size=words).save_pretrained(folder)
            name = f"QLoRA, 1,024 tokens, {words:,} words"
            results.append(with_equal_bits(name, functools.partial(make, folder), 1))
    return all(results)


def inexact(rounds: int) -> bool:
    def way(*loss: Loss, **limit: Any) -> Way:
        return Way(with_lora(llama(**SMALL)), 4096, *loss, **limit)

    flag = way(chunked_loss)
    is_met = show("LoRA, 4,096 tokens, `exact=False`", flag, way(budget="min", exact=False), 0.5)
    ours, ratios = way(room=flag.peak, exact=False), []
    for _ in range(rounds):
        seconds = {each: each.step() for each in random.sample([flag, ours], 2)}
        ratios.append(seconds[ours] / seconds[flag])
    ratio = statistics.median(ratios)
    print(f"At the flag's peak, in {ours.peak / MIB:.0f} MiB: {ratio:.2f} of its step time")
    return is_met and ratio <= 1 and ours.peak <= flag.peak


def longest(_rounds: int) -> bool:
    """A token takes memory in proportion to the widths, so a narrower model shows how much."""
    with torch.device("meta"):
        real = with_lora(llama(**LLAMA_8B, num_hidden_layers=LAYERS_8B).bfloat16())
    trained = sum(each.nbytes for each in real.parameters() if each.requires_grad)
    room = CARD_BYTES - weight_bytes(real) - 3 * trained  # gradients, and AdamW's two moments
    sizes = {name: size // SHRINKAGE for name, size in LLAMA_8B.items()}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": LAYERS_8B}
    ways: dict[str, dict[str, Any]] = {
        "the flag": {},
        "the flag, with a chunked loss": {"loss": functools.partial(chunked_loss, size=32)},
        "Remate": {"budget": "min"},
        "Remate, `exact=False`": {"budget": "min", "exact": False},
    }
    for name, options in ways.items():
        model = with_lora(llama(**sizes).bfloat16(), rank=1)
        # On a CPU that lacks bfloat16, oneDNN would make the logits in float32 first.
        head = model.get_base_model().lm_head
        head.forward = torch.backends.mkldnn.flags(enabled=False)(head.forward)
        token_bytes = SHRINKAGE * Way(model, 2048, steps=1, **options).peak / 2048
        print(f"{name}: {token_bytes / 1024:.0f} KiB a token, so {room / token_bytes:,.0f} tokens")
    return True


def main() -> int:
    parts = {each.__name__: each for each in (lora, qlora, inexact, longest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| case | flag, MiB | Remate, MiB | share | target |\n" + "|---" * 5 + "|")
    results = [parts[name](options.rounds) for name in options.parts or parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
