"""Huawei's two attention operators on a CPU. Each refuses what the documentation rules out for an Atlas A2."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

from torch_npu.limits import HALVES, require

CAUSAL = 3  # a `sparse_mode`


def spans(ends, total):
    require(ends and len(ends) <= 4096, "a length list has 1 to 4096 entries")
    require(all(a < b for a, b in pairwise([0, *ends])), "lengths are cumulative, without a leading zero")
    require(ends[-1] == total, "the last cumulative length must equal T (error 561002)")
    return list(pairwise([0, *ends]))


def attend(q, k, v, scale, *, is_causal=False, bias=None):
    """q, k, v: [tokens, heads, D]; bias: [heads or 1, queries, keys]. A causal mask is aligned to the last key.

    As on the card, a key under a bias of -inf is still read, so its NaN reaches the result.
    """
    q_heads, k_heads, v_heads = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    if bias is None:
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if is_causal else None
        out = F.scaled_dot_product_attention(q_heads, k_heads, v_heads, mask, scale=scale, enable_gqa=True)
    else:
        k_heads, v_heads = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k_heads, v_heads))
        out = (q_heads @ k_heads.mT * scale + bias).softmax(-1) @ v_heads
    return out[0].transpose(0, 1).to(q.dtype)


def check_hiding(query, mask, bias, *, rows, num_heads, num_keys):
    """The shapes of a full mask or bias, which need every sequence to have the same number of queries."""
    widths = {end - start for start, end in rows}
    require(len(widths) == 1, "a full mask or bias needs equal query lengths")
    for name, tensor, heads in (("atten_mask", mask, 1), ("pse_shift", bias, num_heads)):
        if tensor is not None:
            require(tensor.is_contiguous(), "inputs must be contiguous")
            require(
                tensor.dim() == 4 and len(tensor) in (1, len(rows)) and tensor.shape[1:3] == (heads, *widths),
                f"{name}: [B or 1, {heads}, Q, keys]",
            )
            require(tensor.shape[3] >= num_keys, f"{name} is narrower than the keys or the block table")
    require(bias is None or bias.dtype == query.dtype, "pse_shift has the query's dtype")


def check_pages(key, block_table, block_size, kv_lengths, rows):
    require(block_size in (128, 256, 384, 512), "block size: a multiple of 128, up to 512")
    require(key.shape[1:-1] == (block_size,), "cache: [blocks, block size, width]")
    require(block_table.dtype == torch.int32, "the block table is int32")
    require(block_table.is_contiguous(), "inputs must be contiguous")
    require(
        len(rows) == len(kv_lengths) == len(block_table), "one KV length and table row a sequence (561002)"
    )
    require(max(kv_lengths) <= block_table.shape[1] * block_size, "a KV length runs past the block table")
    require(
        all(n >= end - start for n, (start, end) in zip(kv_lengths, rows, strict=True)), "KV length too short"
    )


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    pse_shift=None,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    """Paged in TND or BSH, and unpaged in BSH."""
    kv_heads = num_key_value_heads or num_heads
    is_paged = block_table is not None
    is_causal = sparse_mode == CAUSAL
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "dtype: float16 or bfloat16")
    require(all(x.is_contiguous() for x in (query, key, value)), "inputs must be contiguous")
    require(key.shape == value.shape and key.dim() == 3, "key and value have one shape, of three axes")
    require(num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "at most 64 heads share a KV head")
    require(num_heads <= 256, "at most 256 heads")
    require(sparse_mode in (0, CAUSAL), "the stand-in has sparse modes 0 and 3")
    require(atten_mask is None or atten_mask.dtype in (torch.bool, torch.int8), "the mask is bool or int8")
    head_dim = key.shape[2] // kv_heads
    if input_layout == "TND":
        require(is_paged, "the stand-in has TND only with paging")
        require(head_dim in (64, 128, 192), "head size: TND takes 64, 128 or 192")
        require(is_causal or atten_mask is None, "the stand-in has TND with the causal mask, or none")
        require(pse_shift is None or "TND bias" in torch.npu.card.extras, "TND takes no pse_shift")
        rows = spans(actual_seq_lengths, len(query))
    else:
        require(input_layout == "BSH", f"the stand-in has no kernel for {input_layout}")
        count, width, _ = query.shape
        require(head_dim <= 512 and head_dim % 8 == 0, "head size: a multiple of 16 bytes, up to 512")
        is_narrow = not is_paged and width > 1 and count <= 128
        require(head_dim % 16 == 0 or is_narrow, "head size: a multiple of 16, but for few unpaged prompts")
        lengths = [width] * count
        require(
            list(actual_seq_lengths or lengths) == lengths, "BSH lengths are per sequence, not cumulative"
        )
        rows = [(row * width, (row + 1) * width) for row in range(count)]
    if is_paged:
        kv_lengths = actual_seq_lengths_kv
        check_pages(key, block_table, block_size, kv_lengths, rows)
    else:
        require(
            len(key) == len(rows) and not actual_seq_lengths_kv, "unpaged keys: [B, keys, width], all used"
        )
        kv_lengths = [key.shape[1]] * len(rows)
    if is_causal:
        require(
            atten_mask is not None and atten_mask.shape == (2048, 2048), "mode 3 takes a 2048 x 2048 mask"
        )
    full_mask = None if is_causal else atten_mask
    if full_mask is not None or pse_shift is not None:
        num_keys = block_table.shape[1] * block_size if is_paged else key.shape[1]
        check_hiding(query, full_mask, pse_shift, rows=rows, num_heads=num_heads, num_keys=num_keys)
        # Documented for all paged attention, and within reach once every row has the capacity for its length.
        num_read = sum(math.ceil(length / block_size) for length in kv_lengths) if is_paged else 0
        require(num_read <= len(key), "the sequences' blocks outnumber the cache's")
    if query.is_meta:
        return None
    if is_causal:
        require(atten_mask[:2, :2].tolist() == [[0, 1], [0, 0]], "the mask has 1 strictly above the diagonal")
    bias = None if pse_shift is None else pse_shift.float()
    if full_mask is not None:
        bias = torch.where(full_mask.bool(), -math.inf, 0.0 if bias is None else bias)
    q = query.view(-1, num_heads, head_dim)
    outputs = []
    for row, ((start, end), length) in enumerate(zip(rows, kv_lengths, strict=True)):
        own = block_table[row, : math.ceil(length / block_size)] if is_paged else row
        k, v = (x[own].view(-1, kv_heads, head_dim)[:length] for x in (key, value))
        own_bias = None if bias is None else bias[row % len(bias), :, :, :length]
        outputs.append(attend(q[start:end], k, v, scale, is_causal=is_causal, bias=own_bias))
    return torch.cat(outputs).view_as(query), torch.empty(0)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0,
    keep_prob=1.0, pre_tockens=None, next_tockens=None, inner_precise=0, prefix=None, query_ends=None, kv_ends=None,
):  # fmt: skip
    require(input_layout == "TND" and atten_mask is None, "the stand-in has TND with no mask")
    require(query.dtype in HALVES and query.shape[1] == head_num, "dtype or head count")
    require(query.shape[2] <= 768, "head size: up to 768")
    require(query_ends == kv_ends and len(query_ends) <= 1000, "at most 1000 sequences")
    rows = spans(query_ends, len(query))
    if query.is_meta:
        return None
    out = torch.cat([attend(query[a:b], key[a:b], value[a:b], scale) for a, b in rows])
    statistics = torch.empty(len(query), head_num, 8)
    return out, statistics, statistics.clone(), query.new_empty(0), 0, 0, 0


def most_keys(name, args, kwargs):
    """In any one sequence of a call to either operator."""
    if name == "npu_fusion_attention":
        return max(end - start for start, end in pairwise([0, *args[15]]))
    return max(kwargs.get("actual_seq_lengths_kv") or [args[1].shape[1]])
