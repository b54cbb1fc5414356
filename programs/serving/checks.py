"""What is asked of a running engine. Each check raises if the answer is not transformers'."""

import copy
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import PIL.Image
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

import anynpu
from programs.serving import models
from programs.serving.cases import Engine

CHUNK = 128  # tokens in a step, and in a block of the cache
SMALL = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": CHUNK,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.1,  # the share that must be free at the start
    "skip_tokenizer_init": True,
}


def run(plan: Engine, folder: Path) -> str:
    reference = models.build(plan.model, folder)
    options = {name: value for name, value in (SMALL | plan.options).items() if value is not None}
    if is_quantized := "quantization" in options:
        models.quantize(reference, folder)
    trial = Trial(LLM(str(folder), **options), reference, folder, 0.5 if is_quantized else 0.1)
    replay = torch.npu.NPUGraph.replay
    with mock.patch.object(torch.npu.NPUGraph, "replay", autospec=True) as replays:
        replays.side_effect = replay
        for step in plan.steps:
            torch.manual_seed(1)
            globals()[step](trial)
    if "tensor_parallel_size" not in options:  # whose ranks are other processes
        assert replays.called != options.get("enforce_eager", False), "the mode was not honoured"
    if plan.fused:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trial.generate(prompts(CHUNK), max_tokens=1)  # too long for any graph
        called = {event.name for event in profile.events()}
        assert called.issuperset(plan.fused), f"{plan.fused} were not among {called}"
    return trial.summary()


def prompts(*lengths: int) -> list[list[int]]:
    return [torch.randint(models.VOCABULARY - 8, (length,)).tolist() for length in lengths]


@dataclass
class Trial:
    """An engine, and the errors in the log-probabilities of all the tokens that it has produced."""

    llm: LLM
    reference: torch.nn.Module
    folder: Path
    tolerance: float
    errors: list[float] = field(default_factory=list)
    # Those that went away once transformers broke a near tie between experts the other way.
    errors_at_ties: list[float] = field(default_factory=list)
    remark: str = ""

    def generate(self, prompts: list[Any], lora: Any = None, **sampling: Any) -> list[Any]:
        defaults = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "detokenize": False}
        inputs = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
        chosen = SamplingParams(logprobs=5, **defaults | sampling)
        return self.llm.generate(inputs, chosen, lora_request=lora, use_tqdm=False)

    def compare(self, result: Any, model: Any = None, **inputs: Any) -> list[tuple[int, Any]]:
        """Returns each new token, with all of transformers' log-probabilities at that step."""
        model, prompt, answer = model or self.reference, result.prompt_token_ids, result.outputs[0]
        tokens, steps = [*prompt, *answer.token_ids], []
        rows = models.log_probabilities(model, tokens, **inputs)
        for place, got in enumerate(answer.logprobs, len(prompt)):
            token, row = tokens[place], rows[place - 1]
            if self._error(got, row) > self.tolerance and not inputs:
                self.errors_at_ties.append(self._error(got, row))
                others = models.rerouted(model, tokens[:place], self.tolerance / 10)
                row = min(others, key=lambda other, got=got: self._error(got, other))
            error = self._error(got, row)
            assert error < self.tolerance, f"a log-probability is off by {error:.3f}"
            self.errors.append(error)
            steps.append((token, row))
        return steps

    @staticmethod
    def _error(got: dict[int, Any], row: torch.Tensor) -> float:
        return max(abs(each.logprob - row[token].item()) for token, each in got.items())

    def compare_greedy(self, result: Any, model: Any = None, **inputs: Any) -> None:
        for token, row in self.compare(result, model, **inputs):
            assert row.max() - row[token] < self.tolerance, f"{token} is not the likeliest token"

    def summary(self) -> str:
        errors, ties = self.errors, self.errors_at_ties
        text = f"{statistics.median(errors):.3f} / {max(errors):.3f} over {len(errors)}"
        return (
            text + self.remark + (f"; {len(ties)} rerouted, from {max(ties):.2f}" if ties else "")
        )


def chunked_prefill(trial: Trial) -> None:
    for result in trial.generate(prompts(5, 2 * CHUNK + 22, 33)):
        trial.compare_greedy(result)


def long_answers(trial: Trial) -> None:
    """Enough tokens to meet a few ties between experts."""
    for result in trial.generate(prompts(4, 9, 14, 19), max_tokens=64):
        trial.compare_greedy(result)


def long_prompt(trial: Trial) -> None:
    """Longer than the 2,048 keys that sparse attention keeps. With all, errors reach 1."""
    (result,) = trial.generate(prompts(2600))
    trial.compare_greedy(result)


def prefix_caching(trial: Trial) -> None:
    shared, *endings = prompts(CHUNK + 9, 3, 20)
    for ending in endings:
        (result,) = trial.generate([shared + ending], max_tokens=4)
        trial.compare_greedy(result)
    assert result.num_cached_tokens == CHUNK


def penalties(trial: Trial) -> None:
    """Negative ones favour what has been said, so they matter at every step."""
    (prompt,) = prompts(100)
    repetition, frequency, presence = 1.5, -0.4, -0.7
    (result,) = trial.generate(
        [prompt],
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
    )
    trial.compare(result)
    answer, changed = list(result.outputs[0].token_ids), 0
    logits = trial.reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
    for step, token in enumerate(answer):
        row, seen = logits[step].clone(), prompt + answer[:step]
        row[seen] = torch.where(row > 0, row / repetition, row * repetition)[seen]
        counts = torch.bincount(torch.tensor(answer[:step]).long(), minlength=len(row))
        row -= frequency * counts + presence * (counts > 0)
        assert row.max() - row[token] < trial.tolerance, f"the penalties forbid {token}"
        changed += token != logits[step].argmax()
    assert changed, "the penalties changed no token"


def sampling(trial: Trial) -> None:
    options = {"temperature": 1.5, "top_k": 4, "top_p": 0.95, "seed": 3}
    given = prompts(7)
    (first,), (second,) = (trial.generate(given, **options) for _ in range(2))
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
    steps = trial.compare(first)
    assert all(row.topk(4).values[-1] - row[token] < trial.tolerance for token, row in steps)
    assert any(token != row.argmax() for token, row in steps), "every token was the likeliest"


def lora(trial: Trial) -> None:
    """Two adapters and the bare model, in one batch."""
    requests, references = [None], [trial.reference]
    for number in (1, 2):
        folder = trial.folder / f"lora{number}"
        references.append(copy.deepcopy(trial.reference))
        references[-1].load_state_dict(models.add_lora(trial.reference, folder, number))
        requests.append(LoRARequest(folder.name, number, str(folder)))
    for result, model in zip(trial.generate(prompts(9, 30, 17), requests), references, strict=True):
        trial.compare_greedy(result, model)


def speculation(trial: Trial) -> None:
    """An answer made of two tokens repeats itself, so there are drafts to judge."""
    given = [8 * each for each in prompts(3, 5)]
    allowed = given[0][:2]
    for result in trial.generate(given):
        trial.compare_greedy(result)
    (result,) = trial.generate(given[:1], allowed_token_ids=allowed, max_tokens=24)
    for token, row in trial.compare(result):
        assert token in allowed and row[allowed].max() - row[token] < trial.tolerance
    counts = {each.name: getattr(each, "value", None) for each in trial.llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{k}_tokens"] for k in ("accepted", "draft"))
    assert 0 < accepted < drafted, f"{accepted} of {drafted} drafts were accepted"


def sleep(trial: Trial) -> None:
    """While it sleeps its weights must be gone, and afterwards they must be back."""
    trial.llm.sleep(level=1)
    if anynpu.engine_name() == "cpu":  # on a GPU, to read them is a fault
        (is_gone,) = trial.llm.apply_model(lambda model: not model.lm_head.weight.any().item())
        assert is_gone
    trial.llm.wake_up()
    chunked_prefill(trial)


def image(trial: Trial) -> None:
    processor = transformers.AutoProcessor.from_pretrained(trial.folder)
    picture = PIL.Image.fromarray(torch.randint(256, (112, 168, 3), dtype=torch.uint8).numpy())
    text = "Look: <|vision_start|><|image_pad|><|vision_end|> what is it?"
    (result,) = trial.generate([{"prompt": text, "multi_modal_data": {"image": picture}}])
    inputs = processor(text=[text], images=[picture], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    tokens = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids]])
    trial.compare_greedy(
        result,
        pixel_values=inputs["pixel_values"],
        image_grid_thw=inputs["image_grid_thw"],
        mm_token_type_ids=(tokens == processor.image_token_id).int(),
    )


def memory(trial: Trial) -> None:
    (planned,) = trial.llm.collective_rpc(lambda worker: worker.available_kv_cache_memory_bytes)
    if anynpu.engine_name() == "cpu":
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        share = planned * torch.npu.device_count() / host
        assert 0 < share < 0.5, f"the devices' caches would take {share:.0%} of the host"
        trial.remark = f"; caches on all devices would take {share:.0%} of the host"
    chunked_prefill(trial)
