"""Turns a padded batch into requests and runs them."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers

from .. import checks
from ..assembly.intake import Intake
from ..assembly.loading import mismatch
from ..assembly.options import Options
from ..assembly.prompts import Unpadded, unpad
from ..assembly.setup import Draft, Setup
from ..backends.interface import pages_for
from ..engine.engine import Engine
from ..engine.request import Request
from ..errors import ArgumentError, ModelError, SametokenError
from ..models.network import Network
from ..request import Prompt, SamplingParams
from ..runtime.source import Source
from . import outputs
from .mirror import borrow_engine, device_of, mirror_of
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
    features: Any = None

    @property
    def max_new_tokens(self) -> int:
        return int((self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1])

    @property
    def pad_id(self) -> int:
        """Without one there is no end token either, so only the end of the context can leave a gap."""
        pad = self.config._pad_token_tensor
        return 0 if pad is None else int(pad)


class Loan(NamedTuple):
    engine: Engine
    intake: Intake


def run(call: Call) -> Any:
    longest = max(len(prompt.token_ids) for prompt in _prompts(call)) + call.max_new_tokens
    with borrow(call.model, call.draft_model, call.config, len(call.input_ids), longest) as loan:
        return run_on(loan, call, [None] * len(call.input_ids))


@contextlib.contextmanager
def borrow(model: Any, draft_model: Any, config: Any, num_rows: int, longest: int | None) -> Iterator[Loan]:
    device = device_of(model)
    mirrors = [mirror_of(model, device)]
    if draft_model is not None:
        mirrors.append(mirrors[0] if draft_model is model else mirror_of(draft_model, device))
    target, *draft_networks = (mirror.network for mirror in mirrors if mirror.network)
    _check_pair(target, draft_networks)
    drafts: list[Draft] = [*draft_networks, "lookup"]
    setup = Setup(target, drafts, Options(draft_tokens=_draft_tokens(config, draft_model is not None), device=device))
    length = min(longest or setup.context_length, setup.context_length)
    pages_each = pages_for(length) + pages_for(target.architecture.source_length)
    with borrow_engine(setup, mirrors, min(num_rows, setup.options.max_num_seqs) * pages_each) as engine:
        yield Loan(engine, Intake(setup, engine.runner.capacity))


def run_on(loan: Loan, call: Call, sources: Sequence[Source | None]) -> Any:
    """The engine steps on the caller's thread, so callbacks run where they would in transformers."""
    engine = loan.engine
    requests, rules = _requests(call, sources, loan.intake, engine.runner.architecture.vocab_size)
    engine.submit(requests)
    with outputs.streaming(call.streamer, call.input_ids, requests, call.pad_id) as send_new_columns:
        while engine.has_work:
            engine.step()
            send_new_columns()
    _report_endings(requests, call.max_new_tokens)
    inputs = (call.input_ids, call.attention_mask, call.pad_id)
    return outputs.assemble(call.model, call.config, *inputs, requests, rules, call.features)


def _check_pair(target: Network, drafts: list[Network]) -> None:
    model = target.architecture
    if model.encoder and not target.encoder:
        raise ModelError(f"{target.name} has no encoder, so it can only be an assistant_model")
    for draft in drafts:
        reason = mismatch(draft.architecture, model)
        if model.encoder and not reason:
            if draft.architecture.vocab_size != model.vocab_size:
                reason = f"its vocabulary has {draft.architecture.vocab_size} tokens, not {model.vocab_size}"
            elif not draft.encoder and draft.architecture.width != model.width:
                reason = "it has no encoder, and the model's is of another width"
        if reason:
            raise ModelError(f"assistant_model cannot draft for the model, because {reason}")


def _draft_tokens(config: Any, has_draft: bool) -> int | None:
    """None, which lets the engine adapt, unless the caller has asked for a number."""
    is_chosen = (
        has_draft and config.num_assistant_tokens != config._get_default_generation_params()["num_assistant_tokens"]
    )
    count: int | None = config.num_assistant_tokens if is_chosen else config.prompt_lookup_num_tokens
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
    call: Call, sources: Sequence[Source | None], intake: Intake, vocab_size: int
) -> tuple[list[Request], list[RowRules]]:
    config, prompts, requests, all_rules = call.config, _prompts(call), [], []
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
    num_seen: Counter[tuple[Any, ...]] = Counter()
    for index, prompt in enumerate(prompts):
        token_ids = call.input_ids.new_tensor([prompt.token_ids])
        steps = processors.for_row(index, token_ids, reports_scores=keeps_scores)
        rules = RowRules(token_ids, steps, others, keeps_scores, keeps_logits)
        with checks.naming(f"row {index}"):
            params = SamplingParams(max_tokens=call.max_new_tokens, seed=seed, stop_token_ids=end_ids, **steps.sampling)
            order = intake.order(prompt, params)
        order = replace(order, params=replace(params, min_tokens=min(steps.min_tokens, order.max_new_tokens)))
        # Equal rows are that prompt's first sample, its second, and so on.
        key = (sources[index], *prompt.token_ids)
        order = replace(order, choice_number=num_seen[key], source=sources[index])
        num_seen[key] += 1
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
