"""Routing, where a random checkpoint does not reach."""

import shutil

import pytest
import torch

from sametoken import LLM
from tests.support.checkpoints import edit_tensors
from tests.support.engines import alone, exactly, random_prompt

PROMPTS = [random_prompt(length, length) for length in (1, 20, 75)]


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(("variant", "router"), [("mixtral", "moe.gate.weight"), ("lfm2-moe", "forward.gate.weight")])
def test_of_tied_experts_the_lowest_are_chosen_in_any_batch(checkpoint, tmp_path, variant, router, quantize):
    def outputs(spoiled):
        def edit(tensors):
            for name, tensor in tensors.items():
                if name.endswith((router, "expert_bias")):
                    tensor[1:] = tensor[0]
                elif any(f"experts.{number}." in name for number in spoiled):
                    tensor.copy_(torch.ones_like(tensor))

        folder = shutil.copytree(checkpoint(variant), tmp_path / str(spoiled))
        edit_tensors(folder, edit)
        with LLM(folder, quantize=quantize, draft="self", draft_tokens=3, max_num_batched_tokens=19) as llm:
            together = llm.generate(PROMPTS, exactly(10))
            assert together == alone(llm, PROMPTS, exactly(10))
        return together

    assert outputs([]) == outputs([2, 3, 4]) != outputs([1])
