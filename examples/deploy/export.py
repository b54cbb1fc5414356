"""Packages a language model for generate.cpp. docs/deployment.md has the commands."""

import argparse

import torch
import transformers

import torch_npu  # noqa: F401

LONGEST = 512


class NextToken(torch.nn.Module):
    """The logits of the token that follows (1, length) tokens. For brevity it has no KV cache."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]


def export(model: transformers.PreTrainedModel, path: str) -> None:
    example = torch.zeros(1, 8, dtype=torch.int64, device="npu")
    # A named Dim would refuse the assumptions that CUDA's attention makes of its mask.
    length = torch.export.Dim.DYNAMIC(max=LONGEST)
    with torch.no_grad():
        exported = torch.export.export(
            NextToken(model).eval().to("npu"), (example,), dynamic_shapes=({1: length},)
        )
        torch._inductor.aoti_compile_and_package(exported, package_path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="the .pt2 file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    export(model, options.package)


if __name__ == "__main__":
    main()
