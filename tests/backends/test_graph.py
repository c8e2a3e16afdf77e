"""The op graph, its planner and the cache's layout, apart from any backend."""

import itertools

import pytest

from sametoken.backends import ops
from sametoken.backends.cache_spec import AttentionSpec, CacheGroup, CacheLayout, CrossAttentionSpec, Heads
from sametoken.backends.planner import plan_buffers
from sametoken.loader.locate import open_checkpoint
from sametoken.models.families import build_model
from tests.support.checkpoints import VARIANTS


def graph_of(folder):
    return build_model(open_checkpoint(folder).config).graph


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_buffer_is_overwritten_before_its_last_reader(checkpoint, variant):
    graph, numbers = graph_of(checkpoint(variant)), itertools.count()
    plan = plan_buffers(graph, lambda buffer: "any", lambda kind: next(numbers), lambda op: "any")
    holder = {}
    for op in graph.ops:
        holder |= {plan[user]: user for user in (op, op.output and op.output.buffer) if user}
        assert all(
            holder[plan[tensor.buffer]] is tensor.buffer for tensor in (*op.inputs.values(), op.output) if tensor
        )
    assert all(holder[plan[tensor.buffer]] is tensor.buffer for tensor in graph.outputs.values())
    assert next(numbers) <= 9 < len(graph.ops)


@pytest.mark.parametrize("variant", VARIANTS)
def test_rows_that_need_no_logits_stop_after_the_last_attention(checkpoint, variant):
    graph = graph_of(checkpoint(variant))
    last = max(index for index, op in enumerate(graph.ops) if isinstance(op, ops.PagedAttention))
    assert {op.output.rows for op in graph.ops[: last + 1] if op.output} == {"tokens"}
    assert {op.output.rows for op in graph.ops[last + 1 :]} == {"logit_rows"}


def test_layers_are_grouped_by_shape_and_window_and_an_encoder_shares_the_full_group():
    small, large = Heads(4, 2, 8), Heads(4, 1, 16)
    specs = [AttentionSpec(str(i), *each) for i, each in enumerate([(small, 9), (small,), (small, 9), (large,)])]
    specs += [CrossAttentionSpec(name, small, 40) for name in "ab"]
    layout = CacheLayout(specs)
    assert layout.groups == (CacheGroup(2, 8, 9, 2), CacheGroup(2, 8, None, 2), CacheGroup(1, 16, None, 1))
    assert list(map(layout.locate, specs)) == [(0, 0, 0), (1, 0, 1), (0, 1, 0), (2, 0, 2), (1, 0, 3), (1, 1, 3)]
    assert [layout.encoder_pages(group) for group in range(3)] == [0, 3, 0]
