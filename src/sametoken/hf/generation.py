"""Turns a padded batch into requests and runs them."""

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from .. import checks
from ..assembly.intake import Intake
from ..assembly.options import Options
from ..assembly.prompts import Unpadded, unpad
from ..assembly.setup import Draft, Setup
from ..engine.request import Request
from ..errors import ArgumentError, SametokenError
from ..request import Prompt, SamplingParams
from ..runtime.pages import pages_for
from . import outputs
from .mirror import borrow_engine, mirror_of
from .processors import Processors, RowRules


@dataclass(frozen=True, kw_only=True)
class Call:
    """A call of `generate` once transformers has resolved it. Rows are already repeated for `num_return_sequences`."""

    model: Any
    draft_model: Any
    config: Any
    input_ids: Any
    attention_mask: Any
    position_ids: Any
    processors: list[Any]
    criteria: Any
    streamer: Any
    seed: int | None

    @property
    def max_new_tokens(self) -> int:
        return int((self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1])

    @property
    def pad_id(self) -> int:
        """Without one there is no end token either, so only the end of the context can leave a gap."""
        pad = self.config._pad_token_tensor
        return 0 if pad is None else int(pad)


def run(call: Call) -> Any:
    """The engine steps on the caller's thread, so callbacks run where they would in transformers."""
    prompts = _prompts(call)
    mirrors = [mirror_of(call.model)]
    if call.draft_model is not None:
        mirrors.append(mirrors[0] if call.draft_model is call.model else mirror_of(call.draft_model))
    target, *draft_networks = (mirror.network for mirror in mirrors if mirror.network)
    drafts: list[Draft] = [*draft_networks, "lookup"]
    setup = Setup(target, drafts, Options(draft_tokens=_draft_tokens(call)))
    longest = min(max(len(prompt.token_ids) for prompt in prompts) + call.max_new_tokens, setup.context_length)
    with borrow_engine(setup, mirrors, min(len(prompts), setup.options.max_num_seqs) * pages_for(longest)) as engine:
        requests, rules = _requests(
            call, prompts, Intake(setup, engine.runner.capacity), target.architecture.vocab_size
        )
        engine.submit(requests)
        with outputs.streaming(call.streamer, call.input_ids, requests, call.pad_id) as send_new_columns:
            while engine.has_work:
                engine.step()
                send_new_columns()
    _report_endings(requests, call.max_new_tokens)
    return outputs.assemble(call.model, call.config, call.input_ids, call.attention_mask, call.pad_id, requests, rules)


def _draft_tokens(call: Call) -> int | None:
    """None, which lets the engine adapt, unless the caller has asked for a number."""
    usual = call.config._get_default_generation_params()["num_assistant_tokens"]
    is_chosen = call.draft_model is not None and call.config.num_assistant_tokens != usual
    count: int | None = call.config.num_assistant_tokens if is_chosen else call.config.prompt_lookup_num_tokens
    return count


def _prompts(call: Call) -> list[Unpadded]:
    rows = call.input_ids.tolist()
    masks = [None] * len(rows) if call.attention_mask is None else call.attention_mask.tolist()
    positions = [None] if call.position_ids is None else call.position_ids.tolist()
    prompts = []
    for index, row in enumerate(rows):
        with checks.naming(f"row {index}"):
            prompts.append(unpad(Prompt(row, masks[index], positions[index % len(positions)])))
    return prompts


def _requests(
    call: Call, prompts: list[Unpadded], intake: Intake, vocab_size: int
) -> tuple[list[Request], list[RowRules]]:
    config, requests, all_rules = call.config, [], []
    seed = int(torch.randint(2**62, ())) if call.seed is None and config.do_sample else call.seed
    keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
    keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
    processors = Processors(call.model, config, call.processors, call.input_ids, call.attention_mask)
    endings = [each for each in call.criteria if type(each) is transformers.EosTokenCriteria]
    end_ids = [token for each in endings for token in each.eos_token_id.flatten().tolist() if 0 <= token < vocab_size]
    others = [
        each for each in call.criteria if type(each) is not transformers.MaxLengthCriteria and each not in endings
    ]
    if others and len(prompts) > 1 and config._pad_token_tensor is None:
        raise ArgumentError("rows that stop at different steps must be padded: pass pad_token_id")
    num_seen: Counter[tuple[int, ...]] = Counter()
    for index, prompt in enumerate(prompts):
        token_ids = call.input_ids.new_tensor([prompt.token_ids])
        steps = processors.for_row(index, token_ids, reports_scores=keeps_scores)
        rules = RowRules(token_ids, steps, others, keeps_scores, keeps_logits)
        with checks.naming(f"row {index}"):
            params = SamplingParams(max_tokens=call.max_new_tokens, seed=seed, stop_token_ids=end_ids, **steps.sampling)
            order = intake.order(prompt, params)
        order = replace(order, params=replace(params, min_tokens=min(steps.min_tokens, order.max_new_tokens)))
        # Equal rows are that prompt's first sample, its second, and so on.
        order = replace(order, choice_number=num_seen[tuple(prompt.token_ids)])
        num_seen[tuple(prompt.token_ids)] += 1
        requests.append(Request(order, rules=rules if rules.is_needed else None))
        all_rules.append(rules)
    return requests, all_rules


def _report_endings(requests: list[Request], max_new_tokens: int) -> None:
    """A tensor has no place for why a row ended."""
    for index, request in enumerate(requests):
        if request.error:
            raise SametokenError(f"row {index}: {request.error}")
    cut = [i for i, each in enumerate(requests) if each.finish_reason == "length" and len(each.picks) < max_new_tokens]
    if cut:
        warnings.warn(f"rows {cut} stopped at the end of the model's context", stacklevel=4)
