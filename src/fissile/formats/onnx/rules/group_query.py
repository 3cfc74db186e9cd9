"""ONNX Runtime's GroupQueryAttention, with which language models are exported."""

from __future__ import annotations

import math

from fissile.formats.onnx.registry import MICROSOFT, rule
from fissile.formats.onnx.rules.attention import (
    capped,
    merged_heads,
    products,
    repeated_heads,
    split_heads,
    windowed,
)
from fissile.formats.onnx.rules.microsoft import biased, refuse_set
from fissile.formats.onnx.rules.rotary import embed_positions
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.size import maximum
from fissile.ir.types import INT32
from fissile.ops.cache import Append
from fissile.ops.expression import Fn, call, select


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    b: Tracer,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    offsets: Value | None = None,
    sinks: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Value]:
    refuse_set(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    require(local_window_size != 0, "a window of size 0 holds no key")
    q, k, v = _heads(b, query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, _ = q.shape
    require(k.shape[2] == tokens, "it needs one new key for each query")

    # The first prompt is padded on the right. Later tokens end at each sequence's last position.
    total, last = b.reshape(total_length, (1,)), b.reshape(last_positions, (batch,))
    is_first = b.map(lambda n: call(Fn.EQUAL, n, tokens), total)
    kept = b.map(lambda is_first, at: select(is_first, 0, at + 1 - tokens), is_first, last)
    places = b.add(b.reshape(kept, (batch, 1)), b.positions((1, tokens), 1, INT32))
    if do_rotary:
        require(cosines and sines, "do_rotary needs cos_cache and sin_cache")
        angles = places if positions is None else _given_positions(b, positions, tokens, is_first)
        cos, sin = (b.gather(table, angles) for table in (cosines, sines) if table)
        q, k = (embed_positions(b, x, cos, sin, rotary_interleaved) for x in (q, k))

    # A cache that is longer than the sequences has room to spare, and keeps its size.
    pasts = past_key or b.part(k, 2, 0, 0), past_value or b.part(v, 2, 0, 0)
    append = Append(2, maximum(b.integers(total)[0], pasts[0].shape[2]))
    presents = [b.apply(append, past, new, kept) for past, new in zip(pasts, (k, v), strict=True)]
    k, v = (b.slice(x, 2, 0, offsets.shape[-1]) if offsets else x for x in presents)

    scores = biased(b, capped(b, products(b, q, k, scale), softcap), offsets)
    rows, ends = b.reshape(places, (batch, 1, tokens, 1)), b.reshape(last, (batch, 1, 1, 1))
    newest = b.map(lambda at, end: call(Fn.MIN, at, end), rows, ends) if causal else ends
    oldest = b.sub(newest, local_window_size - 1) if local_window_size > 0 else None
    scores = windowed(b, scores, oldest, newest, -math.inf)
    if sinks is None and smooth_softmax == 1:
        sinks = b.full((num_heads,), 0, q.dtype)
    probabilities = b.softmax(scores) if sinks is None else _softmax_with_sinks(b, scores, sinks)
    return [merged_heads(b, b.matmul(probabilities, repeated_heads(b, v, num_heads))), *presents]


def _heads(
    b: Tracer, query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> list[Value]:
    """The queries, keys and values, which may all be packed into `query`."""
    counts = (heads, shared, shared)
    if key is None or value is None:
        return b.split(split_heads(b, query, sum(counts)), counts, 1)
    return [split_heads(b, x, n) for x, n in zip((query, key, value), counts, strict=True)]


def _given_positions(b: Tracer, positions: Value, tokens: int, is_first: Value) -> Value:
    """The first prompt counts on from the first position given, and ignores the others."""
    start = b.slice(b.reshape(positions, (-1,)), 0, 0, 1)
    counted = b.add(start, b.positions((1, tokens), 1, positions.dtype))
    return b.map(select, is_first, counted, positions)


def _softmax_with_sinks(b: Tracer, scores: Value, sinks: Value) -> Value:
    """Each head has one more score, whose probability goes to no key."""
    column = b.expand(b.reshape(sinks, (-1, 1, 1)), (*scores.shape[:3], 1))
    return b.part(b.softmax(b.concat([scores, column], 3)), 3, 0, scores.shape[3])
