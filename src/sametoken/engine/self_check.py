"""Checks at load that a GPU gives the CPU's bits. That rests on the driver's compiler, which is not ours."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.cache_spec import PAGE_SIZE, CacheLayout, pages_for
from ..backends.excerpt import MAX_TOKENS, Excerpt
from ..backends.graph import Graph, Tracer, keep_logit_rows
from ..backends.interface import NO_SLOT, Backend, Capacity, KVCache, PassResult, Span, StateSpan, Weights
from ..backends.sampling import SampledToken, SamplingMetadata, SamplingSettings
from ..errors import SametokenError
from ..models.loaded_model import LoadedModel
from .encoder_input import FeatureExtractor

_LENGTH = 37  # of the one sequence that the CPU reads. A GPU reads copies of it, end to end, in batches of many sizes
_FEW_ROWS = (17, 9, 5, 3, 2, 1)  # a GPU chooses its kernels by the next power of two. Together they are one copy
_MAX_ROWS = 1024  # no kernel is for larger batches alone
_FAR_START = 64 * PAGE_SIZE  # where attention has several blocks of keys to join
_SAMPLED_ROWS = 16  # a wrong last bit in the masses is lost in most rows' sums
_SAMPLING = (
    SamplingSettings(repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.1, num_top_logprobs=5),
    SamplingSettings(temperature=0.7, noise_key=1),
    SamplingSettings(temperature=1.1, top_k=50, min_p=0.01, noise_key=2, processed_logprobs=True),
    SamplingSettings(temperature=0.9, top_p=0.9, noise_key=3, num_top_logprobs=2, processed_logprobs=True),
)

_Results: TypeAlias = dict[str, NDArray[Any]]


class _Graphs(NamedTuple):
    """Excerpts of a model's."""

    audio_encoder: Graph | None
    cross_attention: Graph | None
    decoder: Graph
    layout: CacheLayout


def check(
    loaded: LoadedModel, backend: Backend, reference: Backend, max_rows: int, extractor: FeatureExtractor | None
) -> None:
    """Raises SametokenError unless each kind of op in the model, and sampling, give the same bits on both backends."""
    if difference := next(_differences(loaded, backend, reference, max_rows, extractor), None):
        raise SametokenError(
            f"the {backend.name} does not give the CPU's results for {loaded.name}, so it is not used: {difference}."
            " Use device='cpu' or another version of NVIDIA's driver, and please report this as a bug in sametoken"
        )


def _differences(
    loaded: LoadedModel, backend: Backend, reference: Backend, max_rows: int, extractor: FeatureExtractor | None
) -> Iterator[str]:
    model, excerpt = loaded.model, Excerpt(loaded.weights)
    graphs = _Graphs(
        excerpt.of(model.encoder.graph) if model.encoder and loaded.has_encoder else None,
        excerpt.of(model.cross_attention_graph) if model.cache_layout.encoder_length else None,
        excerpt.of(model.graph.select("logits")),
        excerpt.cache_layout,
    )
    copies = backend.download(list(excerpt.weights.values()))
    many_rows = [2**power + 1 for power in range(5, _MAX_ROWS.bit_length() - 1) if 2**power < max_rows]
    sizes = (*_FEW_ROWS, *many_rows)
    cpu = _Trial(loaded, graphs, reference, dict(zip(excerpt.weights, copies, strict=True)), (_LENGTH,))
    gpu = _Trial(loaded, graphs, backend, excerpt.weights, sizes)

    if extractor:
        features = ({"features": extractor.compile(each)(_random(4000))} for each in (backend, reference))
        yield from _compare("the audio's features", *features)
    yield from _compare("the encoder", gpu.encode(), cpu.encode())
    expected, first = cpu.read(0, _LENGTH), 0
    for size in sizes:
        rows = np.arange(first, first + size) % _LENGTH
        found, first = gpu.read(first, size), first + size
        yield from _compare(f"a batch of {size}", found, {name: each[rows] for name, each in expected.items()})
    for size in (1, PAGE_SIZE):
        yield from _compare(f"a batch of {size} after a long context", gpu.read_far(size), cpu.read_far(size))
    for ours, theirs in zip(*(_sample(each, model.vocab_size) for each in (backend, reference)), strict=True):
        if repr(ours) != repr(theirs):
            yield f"in sampling, it gives {ours} for the CPU's {theirs}"


def _compare(where: str, found: _Results, expected: _Results) -> Iterator[str]:
    """Devices give NaN other bits, and the engine reports it in any case."""
    for name, theirs in expected.items():
        ours = found[name]
        differs = (ours.view(np.uint32) != theirs.view(np.uint32)) & ~(np.isnan(ours) & np.isnan(theirs))
        if differs.any():
            example = f"{float(ours[differs][0])!r} for {float(theirs[differs][0])!r}"
            yield f"in {where}, {differs.sum()} of {differs.size} results of {name} differ, such as {example}"


class _Trial:
    """Reads copies of one sequence on one backend, with fixed pages and no scheduler."""

    def __init__(
        self, loaded: LoadedModel, graphs: _Graphs, backend: Backend, weights: Weights, sizes: Sequence[int]
    ) -> None:
        self._model, self._graphs, self._backend, self._weights = loaded.model, graphs, backend, weights
        layout, self._num_copies = graphs.layout, -(-sum(sizes) // _LENGTH)
        self._encoder_length = min(layout.encoder_length, 2 * _LENGTH) if layout.has_ragged_encoder else 0
        first = (self._num_copies + 1) * pages_for(_LENGTH)  # the last copy's are for `read_far`
        self._encoder_pages = range(first, first + pages_for(self._encoder_length or layout.encoder_length))
        num_pages = [self._encoder_pages.stop] * len(layout.groups)
        self._cache = KVCache.allocate(backend, layout, num_pages, self._num_copies + 1)
        capacity = Capacity(max(sizes), max(sizes) // _LENGTH + 2, _FAR_START + PAGE_SIZE)
        self._forward = backend.compile(graphs.decoder, weights, self._cache, capacity)

    def encode(self) -> _Results:
        """It also fills the pages that cross-attention reads."""
        backend, weights, results = self._backend, self._weights, _Results()
        if encoder := self._graphs.audio_encoder:
            results |= backend.compile_fixed(encoder, weights)(_random_input(encoder))
        if (graph := self._graphs.cross_attention) and (length := self._encoder_length):
            forward = backend.compile(graph, weights, self._cache, Capacity(length, 1, length))
            span = Span(self._tokens(range(length)), range(length), 0, (), 0, self._encoder_pages)
            results |= _outputs(graph, forward([span._replace(encoder_length=length)]))
        elif graph:
            results |= backend.compile_fixed(graph, weights, self._cache)(_random_input(graph), self._encoder_pages)
        return results

    def read(self, first: int, count: int) -> _Results:
        """So many rows of the copies, which follow those that were read before."""
        spans = []
        for copy in range(first // _LENGTH, -(-(first + count) // _LENGTH)):
            indices = range(_LENGTH)[max(first - copy * _LENGTH, 0) : first + count - copy * _LENGTH]
            spans.append(self._span(copy, indices))
        return _outputs(self._graphs.decoder, self._forward(spans))

    def read_far(self, count: int) -> _Results:
        """At most a page of tokens after a long context, which is the first copy's first page over and over."""
        span = self._span(self._num_copies, range(count))
        tables = [[*[0] * pages_for(_FAR_START), table[0]] for table in span.page_tables]
        return _outputs(self._graphs.decoder, self._forward([span._replace(start=_FAR_START, page_tables=tables)]))

    def _span(self, copy: int, indices: range) -> Span:
        """Recurrent layers take its last token for a draft, which they log, and which the next span replays."""
        own, layout, num_replayed = pages_for(_LENGTH), self._graphs.layout, min(indices.start, 1)
        targets = [copy] * (num_replayed + len(indices) - 1)
        return Span(
            token_ids=self._tokens(indices),
            positions=[997 * index % self._model.num_positions for index in indices],
            start=indices.start,
            page_tables=[range(copy * own, (copy + 1) * own)] * len(layout.groups),
            num_logits=len(indices),
            encoder_pages=self._encoder_pages,
            state=StateSpan(copy if indices.start > 1 else NO_SLOT, copy, num_replayed, targets),
            encoder_length=self._encoder_length,
        )

    def _tokens(self, indices: range) -> list[int]:
        return [(109 * index + 5) % min(self._model.vocab_size, MAX_TOKENS) for index in indices]


def _sample(backend: Backend, vocab_size: int) -> list[SampledToken]:
    """From random logits for the whole vocabulary."""
    graph, count = Tracer(), _SAMPLED_ROWS
    scaled = keep_logit_rows(graph.finish(logits=graph.scale(graph.input("tokens", vocab_size), 3.0)))
    cache = KVCache.allocate(backend, CacheLayout(()), ())
    forward = backend.compile(scaled, {}, cache, Capacity(count, 1, count))
    result = forward([Span([0] * count, range(count), 0, (), count, inputs=_random(count, vocab_size))])
    history, bias = [index % vocab_size for index in (1, 2, 2, 3)], {0: 2.5}
    metadata = [SamplingMetadata(row, settings, 3, history, bias) for row in range(count) for settings in _SAMPLING]
    return result.sample([*metadata, SamplingMetadata(0, SamplingSettings(), scored_token=vocab_size - 1)])


def _outputs(graph: Graph, result: PassResult) -> _Results:
    return {name: result.read(name, slice(None)) for name in graph.outputs}


def _random_input(graph: Graph) -> NDArray[np.float32]:
    assert graph.input
    return _random(int(graph.input.rows), graph.input.width)


def _random(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
