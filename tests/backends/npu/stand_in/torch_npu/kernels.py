"""CPU kernels behind Huawei's operators. Each refuses what the documentation rules out for an Atlas A2."""

import torch
import torch.nn.functional as F

from torch_npu import hccl
from torch_npu.attention import npu_fused_infer_attention_score, npu_fusion_attention  # noqa: F401
from torch_npu.limits import HALVES, require


def npu_scatter_nd_update_(target, indices, updates):
    require(target.dtype == updates.dtype, "dtypes differ")
    require(indices.dtype in (torch.int32, torch.int64), "indices are int32 or int64")
    require(indices.dim() == 2 and indices.shape[1] == 1, "the stand-in has indices of [n, 1]")
    require(updates.shape == (len(indices), *target.shape[1:]), "updates: a row of the target for each index")
    if not target.is_meta:
        require(indices.min() >= 0 and indices.max() < len(target), "an index is out of range")
        target[indices[:, 0]] = updates
    return target


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    """Releases without `cache_mode` always pass its default to CANN."""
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
