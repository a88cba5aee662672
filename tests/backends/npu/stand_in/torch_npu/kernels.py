"""CPU kernels behind Huawei's operators. Each refuses what the documentation rules out for an Atlas A2."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from torch_npu import hccl

HALVES = (torch.float16, torch.bfloat16)


class Violation(RuntimeError):
    """A real card would have failed, hung, given a wrong answer or been very slow."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def spans(ends, total):
    require(ends and len(ends) <= 4096, "a length list has 1 to 4096 entries")
    require(all(a < b for a, b in pairwise([0, *ends])), "lengths are cumulative, without a leading zero")
    require(ends[-1] == total, "the last cumulative length must equal T (error 561002)")
    return list(pairwise([0, *ends]))


def attend(q, k, v, scale, is_causal):
    """[tokens, heads, D] each. A causal mask is aligned to the last key."""
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if is_causal else None
    q_heads, k_heads, v_heads = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q_heads, k_heads, v_heads, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).to(q.dtype)


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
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
    """The paged forms only."""
    kv_heads = num_key_value_heads or num_heads
    kv_lengths = actual_seq_lengths_kv
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "dtype: float16 or bfloat16")
    require(all(x.is_contiguous() for x in (query, key, value, block_table)), "inputs must be contiguous")
    require(num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "at most 64 heads share a KV head")
    require(block_size in (128, 256, 384, 512), "block size: a multiple of 128, up to 512")
    require(
        key.shape == value.shape and key.shape[1:-1] == (block_size,), "cache: [blocks, block size, width]"
    )
    require(block_table.dtype == torch.int32, "the block table is int32")
    head_dim = key.shape[2] // kv_heads
    if input_layout == "TND":
        require(head_dim in (64, 128, 192), "head size: TND takes 64, 128 or 192")
        rows = spans(actual_seq_lengths, len(query))
    else:
        require(input_layout == "BSH", f"the stand-in has no kernel for {input_layout}")
        require(head_dim <= 512 and head_dim % 16 == 0, "head size: a multiple of 16, up to 512")
        count, width, _ = query.shape
        require(list(actual_seq_lengths) == [width] * count, "BSH lengths are per sequence, not cumulative")
        rows = [(row * width, (row + 1) * width) for row in range(count)]
    require(
        len(rows) == len(kv_lengths) == len(block_table), "one KV length and table row a sequence (561002)"
    )
    require(max(kv_lengths) <= block_table.shape[1] * block_size, "a KV length runs past the block table")
    require(
        all(n >= end - start for n, (start, end) in zip(kv_lengths, rows, strict=True)), "KV length too short"
    )
    if sparse_mode == 3:
        require(
            atten_mask is not None and atten_mask.shape == (2048, 2048), "mode 3 takes a 2048 x 2048 mask"
        )
        require(atten_mask.dtype in (torch.bool, torch.int8), "the mask is bool or int8")
    else:
        require(sparse_mode == 0 and atten_mask is None, "the stand-in has mode 3, and mode 0 with no mask")
    if query.is_meta:
        return None
    if sparse_mode == 3:
        require(atten_mask[:2, :2].tolist() == [[0, 1], [0, 0]], "the mask has 1 strictly above the diagonal")
    q = query.view(-1, num_heads, head_dim)
    outputs = []
    for (start, end), length, table in zip(rows, kv_lengths, block_table, strict=True):
        k, v = (
            x[table[: -(-length // block_size)]].view(-1, kv_heads, head_dim)[:length] for x in (key, value)
        )
        outputs.append(attend(q[start:end], k, v, scale, sparse_mode == 3))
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
    out = torch.cat([attend(query[a:b], key[a:b], value[a:b], scale, False) for a, b in rows])
    statistics = torch.empty(len(query), head_num, 8)
    return out, statistics, statistics.clone(), query.new_empty(0), 0, 0, 0


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode == "Norm", "the default cache mode is another layout")
    require(key.is_contiguous() and value.is_contiguous(), "inputs must be contiguous")
    require(key_cache.dim() == 4 and key.shape[1:] == key_cache.shape[2:], "cache: [blocks, size, heads, D]")
    require(key.dtype == value.dtype == key_cache.dtype, "dtypes differ")
    require(
        slot_mapping.dtype == torch.int32 and slot_mapping.shape == key.shape[:1], "one int32 slot a token"
    )
    if not key.is_meta:
        is_written = slot_mapping != -1
        slots = slot_mapping[is_written]
        require(len(slots.unique()) == len(slots), "slots must be unique")
        key_cache.flatten(0, 1)[slots] = key[is_written]
        value_cache.flatten(0, 1)[slots] = value[is_written]


def npu_mm_all_reduce_base(x1, x2, hcom):
    group = hccl.ProcessGroup.current
    require(group and hcom == group.get_hccl_comm_name(group.rank()), "hcom names this rank's communicator")
    require(group.size() in (1, 2, 4, 8), "1, 2, 4 or 8 cards")
    require(x1.dtype in HALVES and x1.dtype == x2.dtype, "dtype: float16 or bfloat16")
    require(x1.dim() in (2, 3) and x1.is_contiguous(), "x1: [m, k] or [b, s, k], not transposed")
    require(x2.dim() == 2 and len(x2) == x1.shape[-1], "x2: [k, n]")
    require(x2.is_contiguous() or x2.t().is_contiguous(), "x2 is contiguous, or the transpose of that")
    if x1.is_meta:
        return None
    out = (x1.float() @ x2.float()).to(x1.dtype)
    hccl.all_reduce(out)
    return out


def npu_rms_norm(x, gamma, epsilon=1e-6):
    require(x.dim() >= 2 and gamma.shape == x.shape[-1:], "gamma matches the last of at least two dimensions")
    require(gamma.dtype == x.dtype, "gamma has the input's dtype")
    if x.is_meta:
        return None
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require(x1.shape == x2.shape and x1.dtype == x2.dtype, "the two inputs match")
    if x1.is_meta:
        return npu_rms_norm(x1, gamma)
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, additional_output=False):
    require(x1.shape == x2.shape and gamma.shape == beta.shape == x1.shape[-1:], "shapes differ")
    require(x1.dtype == x2.dtype == gamma.dtype == beta.dtype, "dtypes differ")
    if x1.is_meta:
        return None
    total = x1 + x2
    y, mean, rstd = torch.native_layer_norm(total.float(), gamma.shape, gamma.float(), beta.float(), epsilon)
    return y.to(x1.dtype), mean, rstd, total if additional_output else torch.full_like(total, torch.nan)


def npu_fast_gelu(x):
    return None if x.is_meta else (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


def npu_swiglu(x, dim=-1):
    require(x.is_contiguous() and x.shape[dim] % 2 == 0, "the input is contiguous, with two halves")
    if x.is_meta:
        return None
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def npu_gelu(x, *, approximate="none"):
    return None if x.is_meta else F.gelu(x, approximate=approximate)


def npu_rotary_mul(x, cos, sin):
    require(
        x.dim() == 4 and x.shape[3] % 2 == 0 and x.shape[3] < 896, "x: [B, S, N, D], D even and below 896"
    )
    require(cos.shape == sin.shape == (1, x.shape[1], 1, x.shape[3]), "cos and sin: [1, S, 1, D]")
    require(x.dtype == cos.dtype == sin.dtype, "dtypes differ")
    if x.is_meta:
        return None
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)
