"""Each C kernel against the portable oracle, on every instruction set here, with odd sizes and tails."""

import math

import pytest
import torch

from mmserve.backends.cache import AttentionBatch, CacheShape
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cpu.layers import PackedLinear, Products, quantize
from mmserve.backends.cpu.memory import Memory
from mmserve.backends.portable import PortableBackend

ORACLE = PortableBackend(torch.device("cpu"), torch.float32)
# (rows, inputs, outputs). The last is large enough for several threads and several blocks of rows.
SIZES = [(1, 1, 1), (3, 7, 5), (13, 33, 65), (29, 130, 31), (12, 64, 32), (70, 2100, 110)]
ATTENTION_ERRORS = {Products.INT8: 0.01, Products.BFLOAT16: 0.004, Products.FLOAT16: 0.002}


@pytest.fixture(autouse=True)
def seeded_and_threaded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def require(library, products):
    if not products.are_in(library):
        pytest.skip(f"this build has no {products.value} products")


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_exact_products(library, dtype):
    for rows, inputs, outputs in [*SIZES, *((rows, 9, 40) for rows in range(1, 14))]:
        weight = (torch.randn(outputs, inputs) / math.sqrt(inputs)).to(dtype)
        bias = torch.randn(outputs).to(dtype)
        x = torch.randn(rows, inputs)
        assert_close(CpuBackend(library).linear(weight, bias)(x), ORACLE.linear(weight, bias)(x))


@pytest.mark.parametrize("products", Products)
def test_a_row_gets_the_same_bits_however_many_panels_are_read_at_once(library, products):
    require(library, products)
    x = torch.randn(13, 70)
    for panels in range(1, 11):
        weight = torch.randn(panels * library.features.panel - 3, 70).bfloat16()
        layer = PackedLinear(library, Memory(), products, weight, torch.randn(len(weight)))
        panel_by_panel = layer(x)
        for rows in range(10):
            assert layer(x[:rows]).equal(panel_by_panel[:rows])


def test_every_finite_float16_is_widened_exactly(library):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    assert CpuBackend(library).linear(weight)(torch.ones(1, 1))[0].equal(weight[:, 0].float())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
def test_activations(library, activation):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e4, -90, 90, 1e4])])[:, None]
    layers = (
        backend.bulk_linear(torch.ones(3, 1), None, activation) for backend in (CpuBackend(library), ORACLE)
    )
    assert_close(*(layer(x) for layer in layers), tolerance=1e-6)


def test_bfloat16_products_round_both_factors(library):
    require(library, Products.BFLOAT16)
    for rows, inputs, outputs in SIZES:
        weight = torch.randn(outputs, inputs) / math.sqrt(inputs)
        x = torch.randn(rows, inputs)
        expected = ORACLE.linear(weight.bfloat16())(x.bfloat16().float())
        assert_close(CpuBackend(library, Products.BFLOAT16).linear(weight)(x), expected)


def test_float16_products_lose_less_than_bfloat16_at_any_scale(library):
    require(library, Products.FLOAT16)
    for (rows, inputs, outputs), scale in zip(SIZES, [1, 1, 1e-9, 1e9, 1, 1], strict=True):
        weight = (torch.randn(outputs, inputs) / math.sqrt(inputs)).half()
        x = scale * torch.randn(rows, inputs)
        actual = CpuBackend(library, Products.FLOAT16).linear(weight)(x)
        assert relative_error(actual, ORACLE.linear(weight)(x)) < 0.0015


def test_int8_products(library):
    require(library, Products.INT8)
    for rows, inputs, outputs in SIZES:
        weight = torch.randn(outputs, inputs)
        bias = torch.randn(outputs)
        x = torch.randn(rows, inputs) + 1
        actual = CpuBackend(library, Products.INT8).linear(weight, bias)(x)
        assert relative_error(actual, ORACLE.linear(weight, bias)(x)) < 0.02


def test_int8_loses_no_more_than_rounding_each_row_to_8_bits(library):
    require(library, Products.INT8)
    x, weight = torch.randn(2, 64, 768)

    def rounded(rows):
        steps = rows.abs().amax(1, keepdim=True) / 127
        return (rows / steps).round() * steps

    exact = x @ weight.T
    actual = CpuBackend(library, Products.INT8).linear(weight)(x)
    assert relative_error(actual, exact) < 1.1 * relative_error(rounded(x) @ rounded(weight).T, exact)


@pytest.mark.parametrize("width", [256, 32768])
def test_no_int8_sum_overflows(library, width):
    """Both factors are rotated into the worst cases: the same few channels of each span, all at the limit."""
    require(library, Products.INT8)
    rotation = quantize(library.c, torch.eye(256))[0].sign() / 16
    channels = torch.arange(256)
    masks = [channels % 32 < count for count in (1, 2, 3, 4, 6, 8, 32)] + [channels % 4 < 2]
    rows = (torch.stack(masks).float() @ rotation.T).repeat(1, width // 256)
    rows = torch.cat([rows, -rows])
    actual = CpuBackend(library, Products.INT8).linear(rows)(rows)
    torch.testing.assert_close(actual, rows @ rows.T, rtol=0.03, atol=0.1)


def test_an_outlier_channel_does_not_drown_the_others_in_int8(library):
    require(library, Products.INT8)
    weight = torch.randn(40, 256)
    weight[:, 5] = 0
    x = torch.randn(9, 256)
    x[:, 5] = 100
    # Rounding without the rotation gives 0.23.
    assert relative_error(CpuBackend(library, Products.INT8).linear(weight)(x), x @ weight.T) < 0.07


@pytest.mark.parametrize("products", Products)
def test_a_row_depends_on_no_other_and_keeps_its_nan(library, products):
    require(library, products)
    layer = CpuBackend(library, products).linear(torch.randn(50, 70).bfloat16())
    x = torch.randn(15, 70)
    x[3, 9] = math.nan
    x[4] = 0
    out = layer(x)
    assert out[3].isnan().all() and not out[4].any()
    assert all(layer(x[row : row + 1])[0].equal(out[row]) for row in (0, 2, 11, 14))


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (5, 2, 6), (400, 771)])
def test_norms_and_swiglu(library, shape):
    backend = CpuBackend(library)
    gain, bias = torch.randn(2, shape[-1])
    x, residual = torch.randn(2, *shape) + 3
    for make in (lambda b: b.rms_norm(gain, 1e-5), lambda b: b.layer_norm(gain, bias, 1e-5)):
        assert_close(make(backend)(x), make(ORACLE)(x))
        assert_close(make(backend)(x.clone(), residual), make(ORACLE)(x, residual))
    gate_up = 30 * torch.randn(shape[0], 2 * shape[-1])
    assert_close(backend.swiglu(gate_up), ORACLE.swiglu(gate_up))


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 18), (2, 64), (2, 72)])
def test_segment_attention(library, heads, head_dim):
    lengths = [1, 129, 13, 128, 300]
    q, k, v = (2 * torch.randn(sum(lengths), 3, heads, head_dim)).unbind(1)
    actual = CpuBackend(library).segment_attention(q, k, v, lengths, 0.2)
    assert_close(actual, ORACLE.segment_attention(q, k, v, lengths, 0.2), tolerance=1e-4)


@pytest.mark.parametrize("products", ATTENTION_ERRORS)
@pytest.mark.parametrize("sharpness", [0, 0.3, 2], ids=["flat", "broad", "sharp"])
def test_segment_attention_in_rounded_products(library, products, sharpness):
    require(library, products)
    lengths = [1, 97, 13, 200]
    for head_dim in (7, 72):
        q, k, v = torch.randn(sum(lengths), 3, 2, head_dim).unbind(1)
        # Runs of values of one sign make the largest sums.
        v = v + 9 * (torch.arange(len(v)) // 32 % 2)[:, None, None]
        arguments = (q, k, v, lengths, sharpness / math.sqrt(head_dim))
        actual = CpuBackend(library, products).segment_attention(*arguments)
        assert (
            1e-5 < relative_error(actual, ORACLE.segment_attention(*arguments)) < ATTENTION_ERRORS[products]
        )


@pytest.mark.parametrize("products", Products)
@pytest.mark.parametrize("part", range(3), ids=list("qkv"))
def test_a_nan_stays_in_its_segment(library, products, part):
    require(library, products)
    backend = CpuBackend(library, products)
    qkv = torch.randn(40, 3, 1, 32)
    qkv[7, part, 0, 2] = math.nan
    out = backend.segment_attention(*qkv.unbind(1), [21, 19], 0.2)
    assert out[7].isnan().any()
    assert out[21:].equal(backend.segment_attention(*qkv[21:].unbind(1), [19], 0.2))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 2), (9, 3, 64), (14, 1, 22)])
def test_paged_attention_over_chunks_and_drafts(library, heads, kv_heads, head_dim):
    backend = CpuBackend(library)
    oracle = PortableBackend(torch.device("cpu"), torch.float32)
    oracle.tuning = backend.tuning
    shape = CacheShape(2, heads, kv_heads, head_dim)
    ours, theirs = (each.new_cache(shape, 6) for each in (backend, oracle))
    table = torch.tensor([[4, 1, 3], [2, 5, 0]], dtype=torch.int32)
    starts = [0, 0]
    for lengths in ([120, 1], [137, 126], [1, 1], [5, 5]):
        spans = [torch.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        starts = [int(span[-1]) + 1 for span in spans]
        slots = [blocks[span // 128] * 128 + span % 128 for blocks, span in zip(table, spans, strict=True)]
        batch = AttentionBatch(
            slots=torch.cat(slots).int(),
            indices=torch.cat(spans).int(),
            block_table=table,
            rows=torch.arange(2),
            last_places=torch.tensor(lengths).cumsum(0) - 1,
            query_lengths=lengths,
            kv_lengths=starts,
            is_decode=lengths[0] == lengths[1],
        )
        angles = torch.randn(sum(lengths), head_dim // 2)
        for layer in range(2):
            qkv = torch.randn(sum(lengths), heads + 2 * kv_heads, head_dim)
            paired = qkv.clone()
            paired[:, : heads + kv_heads] = qkv[:, : heads + kv_heads, backend.rotary_order(head_dim)]
            assert_close(ours.begin(batch, angles)(layer, paired), theirs.begin(batch, angles)(layer, qkv))
