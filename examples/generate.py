"""Generates text on npu, eager and compiled, and checks it against the plain engine."""

import argparse
import functools
import sys
import time
from dataclasses import dataclass

import torch
import transformers

import anynpu
import torch_npu  # noqa: F401  (registers the npu device)

# Compiled code sums in another order. In float32 that moves a logit by far less than this.
TOLERANCE = 1e-3


@dataclass
class Generation:
    tokens: list[int]
    logits: torch.Tensor
    tokens_per_second: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--random-weights", action="store_true", help="use a tiny untrained model: no network")
    add("--prompt", default="Explain in two sentences why the sky is blue.")
    add("--tokens", type=int, default=48, help="the most tokens to generate")
    add("--no-compile", action="store_true", help="leave out the compiled run")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")
    return options


def load(name: str):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name}: {error}\n--random-weights needs no model and no network.")


def make_untrained():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)  # one token a byte, so it needs no files
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


def encode(tokenizer, text: str) -> transformers.BatchEncoding:
    if tokenizer.chat_template is None:
        return tokenizer(text, return_tensors="pt")
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def compile_decoding(model) -> None:
    """Compiles the one-token step. The prompt is read once, so compiling that would not pay."""
    eager = model.forward
    compiled = torch.compile(eager, dynamic=False)

    @functools.wraps(eager)
    def forward(input_ids, **inputs):
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **inputs)

    model.forward = forward


def generate(model, prompt: transformers.BatchEncoding, device: str, tokens: int) -> Generation:
    """Decodes greedily, twice: the first time warms up and compiles, and the second is timed."""
    model.to(device)
    prompt.to(device)
    for _ in range(2):
        start = time.perf_counter()
        output = model.generate(
            **prompt,
            max_new_tokens=tokens,
            do_sample=False,
            cache_implementation="static",  # every step has the same shapes
            disable_compile=True,  # or transformers itself would compile on plain cuda
            return_dict_in_generate=True,
            output_logits=True,
        )
        new_tokens = output.sequences[0, prompt.input_ids.shape[1] :].tolist()  # waits for them
        seconds = time.perf_counter() - start
    return Generation(new_tokens, torch.cat(output.logits).cpu(), len(new_tokens) / seconds)


def check(label: str, actual: Generation, expected: Generation) -> None:
    """Prints the speed, or exits if npu disagrees with the plain engine."""
    if actual.tokens != expected.tokens:
        sys.exit(f"{label} differs from the plain engine:\n{actual.tokens}\n{expected.tokens}")
    error = (actual.logits - expected.logits).abs().max() / expected.logits.abs().max()
    if not error <= TOLERANCE:
        sys.exit(f"{label} differs from the plain engine: its logits are off by {error:.1e}")
    print(f"{label:14}{actual.tokens_per_second:8.1f} tokens/s, same tokens, error {error:.0e}")


def main() -> None:
    options = parse_arguments()
    engine = anynpu.engine_name()
    if engine == "off":
        sys.exit("There is no npu device, because ANYNPU_ENGINE=off.")
    print(f"Engine: {engine}. Device: {torch.npu.get_device_name()}.")
    model, tokenizer = make_untrained() if options.random_weights else load(options.model)
    prompt = encode(tokenizer, options.prompt)

    expected = generate(model, prompt, engine, options.tokens)
    eager = generate(model, prompt, "npu", options.tokens)
    print(f"\n> {options.prompt}\n{tokenizer.decode(eager.tokens, skip_special_tokens=True)!r}\n")
    print(f"{f'plain {engine}':14}{expected.tokens_per_second:8.1f} tokens/s")
    check("npu eager", eager, expected)

    if not options.no_compile:
        print("Compiling. The first time, this can take minutes.", file=sys.stderr)
        compile_decoding(model)
        check("npu compiled", generate(model, prompt, "npu", options.tokens), expected)


if __name__ == "__main__":
    main()
