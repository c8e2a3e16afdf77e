"""What a cheaper output layer costs a draft head in agreement, and what it saves in time.

    python benchmarks/draft_head.py agreement --prompts chat.jsonl
    python benchmarks/draft_head.py time

For agreement, the 135M model with 8-bit layers stands in for a head, and drafts for the 360M model. Times are those of
the MTP layer in the checkpoint that random_qwen.py writes.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np
from common import MEDIUM, RANDOM_QWEN, SMALL

from sametoken import LLM, SamplingParams
from sametoken.backends.interface import Span
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings
from sametoken.engine.sequence import TokenSequence
from sametoken.entrypoints.measuring.workloads import load_conversations
from sametoken.loader.locate import open_checkpoint
from sametoken.models.layers.module import Weight
from sametoken.models.loaded_model import LoadedModel
from sametoken.runtime.loading import load_weights
from sametoken.spec_decode.vocabulary_cut import VocabularyCut

OUTPUT_SHARES = (0.1, 0.5)  # about those of Qwen3.5-0.8B's head, in 16 bits and with quantize="int4"


def stand_in(bits: int, threads: int | None) -> LLM:
    class StandIn(LoadedModel):
        def _bits_of(self, weight: Weight) -> int | None:
            return bits if weight == self._head else super()._bits_of(weight)

    llm = LLM(SMALL, draft=None, threads=threads)
    models, tensors = llm._engine.models, dict(open_checkpoint(SMALL).open_tensors())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    loaded = StandIn(SMALL, replace(models.target.model, tie_word_embeddings=False), tensors, 8)
    load_weights([loaded], models.config)
    llm._engine = type(llm._engine)(replace(models, target=loaded), llm._engine.text)
    return llm


def agreement(arguments: argparse.Namespace) -> None:
    with LLM(MEDIUM, draft=None, threads=arguments.threads) as llm:
        outputs = llm.chat(load_conversations(arguments.prompts)[:16], SamplingParams(max_tokens=128))
        vocab_size = llm._engine.models.target.model.vocab_size
    for bits in (8, 4):
        with stand_in(bits, arguments.threads) as llm:
            prompts, texts = [each.prompt_token_ids for each in outputs], [each.token_ids for each in outputs]
            scores = llm.score(prompts, texts, top_logprobs=20)
        for share in (0, *OUTPUT_SHARES):
            cut, agreed, sizes = VocabularyCut([*range(8192, vocab_size, 8192), vocab_size], share), [], []
            for score in scores:
                sequence = TokenSequence(score.prompt_token_ids, None, None)
                for token, likeliest in zip(score.token_ids, score.top_logprobs, strict=True):
                    cut.update([sequence])
                    agreed.append(token == next((each for each in likeliest if each < cut.num_ids), None))
                    sizes.append(cut.num_ids)
                    sequence.token_ids.append(token)
            print(
                f"{bits} bits, output layer at {share} of a target's pass: {statistics.mean(agreed):.1%} of"
                f" {len(agreed)} tokens, with {statistics.mean(sizes):.0f} of {vocab_size} ids"
            )


def pass_times(arguments: argparse.Namespace) -> None:
    def milliseconds(runner: Any) -> float:
        span, times = Span([5], [0], 0, [[0]], 1, inputs=np.ones((1, runner.model.hidden_size), np.float32)), []
        for _ in range(15):
            evicting.sum()  # as the target's pass does
            start = time.perf_counter()
            runner.sample(runner.run([span]), [SamplingMetadata(0, SamplingSettings())])
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    evicting = np.ones(1 << 25)
    for quantize, bits in (("int4", 8), (None, 4)):
        with LLM(arguments.checkpoint, draft="mtp", quantize=quantize, threads=arguments.threads) as llm:
            runner = llm._engine.client.call(lambda core: core.model_runners[1])
            head = runner.loaded
            print(f"{bits} bits, which is {head.output_share:.2f} of the target's pass")
            for num_ids in (head.cuts[-1], 98304, 32768):
                runner.model = head.cut_to(num_ids)
                runner.compile()
                print(f"    {num_ids} ids: {milliseconds(runner):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("agreement", "time"))
    parser.add_argument("--prompts", default="chat", help="a built-in set or a file")
    parser.add_argument("--checkpoint", default=RANDOM_QWEN)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    (agreement if arguments.part == "agreement" else pass_times)(arguments)


if __name__ == "__main__":
    main()
