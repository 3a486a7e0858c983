"""Matrix products and convolutions on tensor cores: every strategy, the refusals, and the check before first use."""

import itertools
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import dnn
from ruda.core import ConvSetupError, OptionError, UnsupportedError, bfloat16, float16, float32, float64
from ruda.dnn import ConvAlgorithm, Strategy, TileKind
from ruda.kernels.plan import plans
from ruda.kernels.skeletons.gemm import tensor
from ruda.kernels.skeletons.gemm.tensor import tiles
from ruda.kernels.skeletons.gemm.tensor.kernel import gemm_tensor
from ruda.kernels.tune import _trust
from tests.support.arrays import assert_close, exact, layouts, normal, on_device, seeds
from tests.support.convolutions import FIRST, LAST, PASSES, Problem, convolve, problems
from tests.support.runtimes import Planner, twin

SYNC_CYCLIC, SYNC_STRIDED, ASYNC_CYCLIC, ASYNC_STRIDED, TMA = ConvAlgorithm
CMMA, MMA, WGMMA = TileKind
VALID = [
    Strategy(*pair)
    for pair in [
        (SYNC_CYCLIC, CMMA),
        (SYNC_STRIDED, MMA),
        (ASYNC_CYCLIC, CMMA),
        (ASYNC_STRIDED, MMA),
        (TMA, CMMA),
        (TMA, MMA),
        (ASYNC_STRIDED, WGMMA),
        (TMA, WGMMA),
    ]
]
EVERY = [Strategy(*pair) for pair in itertools.product(ConvAlgorithm, TileKind)]
FORMS = {"N": "contiguous", "T": "reversed_axes"}
PROBLEMS = [
    Problem((3, 19, 70), (21, 19, 3), {"stride": 2, "padding": 1}),
    Problem((2, 72, 9, 11), (40, 72, 3, 2), {"stride": (1, 2), "padding": ((1, 2), (1, 0)), "dilation": (2, 1)}),
    Problem((2, 64, 4, 5, 6), (64, 64, 2, 1, 3), {"padding": 1}),
]


def on_this_card(strategy, dtype):
    """The strategy itself on a Hopper card and the simulator. Another card must refuse those that it lacks."""
    return tensor.device_refusal(rk.get_runtime(), strategy, dtype, "tf32") is None


def check_or_refused(strategy, dtype, check):
    if on_this_card(strategy, dtype):
        return check()
    assert rk.get_runtime().limits.capability != 90
    with pytest.raises(UnsupportedError, match="compute capability"):
        check()


def dtype_for(strategy, turn):
    dtypes = (bfloat16, float16) if strategy.tile_kind is WGMMA else (bfloat16, float16, float32)
    return dtypes[turn % len(dtypes)]


def check_matmul(rng, strategy, dtype, shapes, arrangement, **options):
    a, b = (normal(rng, *shape, dtype=dtype) for shape in shapes)
    result = dnn.matmul(*map(on_device, (a, b), arrangement), strategy=strategy, precision="tf32", **options)
    assert_close(result, a.astype(float64) @ b.astype(float64), options.get("out_dtype", dtype), tf32=True)


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", VALID, ids=str)
@pytest.mark.parametrize(
    ("turn", "form", "m", "k", "n"), [(0, "NN", 136, 392, 72), (1, "TT", 64, 128, 128), (2, "TN", 67, 1301, 35)]
)
def test_matmul(strategy, turn, form, m, k, n, rng):
    dtype, arrangement = dtype_for(strategy, turn + VALID.index(strategy)), [FORMS[letter] for letter in form]
    check_or_refused(strategy, dtype, lambda: check_matmul(rng, strategy, dtype, [(m, k), (k, n)], arrangement))


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", VALID, ids=str)
@pytest.mark.parametrize("which", PASSES)
def test_every_pass_in_every_rank(strategy, which, rng, environment):
    """On the simulator the ranks take turns, since compiling is slow there."""
    turn = VALID.index(strategy) + PASSES.index(which)
    for problem in PROBLEMS if environment == "cuda" else [PROBLEMS[turn % 3]]:
        dtype = dtype_for(strategy, turn // 3)
        check_or_refused(strategy, dtype, lambda: problem.check(rng, which, strategy, dtype=dtype, tf32=True))  # noqa: B023


@pytest.mark.cuda
@given(st.data(), st.booleans(), st.sampled_from(PASSES), st.tuples(layouts, layouts, layouts), seeds)
def test_any_convolution_in_any_layout(data, transposed, which, arrangement, rng):
    problem = data.draw(problems(transposed).filter(lambda problem: problem.options["groups"] == 1))
    strategy = data.draw(st.sampled_from([each for each in VALID if on_this_card(each, float16)]))
    problem.check(rng, which, strategy, arrangement, float16)


@pytest.mark.cuda
@given(st.data(), st.tuples(*[st.sampled_from([1, 8, 23, 72])] * 3), st.tuples(layouts, layouts), seeds)
@settings(max_examples=settings.default.max_examples // 2)
def test_any_batch_of_products_in_any_layout(data, sizes, arrangement, rng):
    (m, k, n), batches = sizes, data.draw(st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((2,), (2,))]))
    strategy = data.draw(st.sampled_from([each for each in VALID if on_this_card(each, float16)]))
    check_matmul(rng, strategy, float16, [(*batches[0], m, k), (*batches[1], k, n)], arrangement, out_dtype=float32)


@pytest.mark.cuda
def test_every_shape_of_the_fastest_strategy(rng, monkeypatch, request):
    request.addfinalizer(plans.clear)
    strategy = tensor.strategies(rk.get_runtime(), float16, "strict", unasked=False)[0]
    for recipe in tensor.recipes(rk.get_runtime(), strategy, float16):
        monkeypatch.setattr(tensor, "recipes", lambda *_, only=recipe: [only])
        plans.clear()
        check_matmul(rng, strategy, float16, [(264, 136), (136, 264)], [FORMS["T"], FORMS["N"]])


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [LAST, FIRST])
def test_large_halves_take_tensor_cores_unasked_and_fuse_the_epilogue(layout, rng, caplog):
    x, weight, residual = (
        normal(rng, *shape, dtype=float16) for shape in ((2, 64, 9, 9), (48, 64, 3, 3), (2, 48, 9, 9))
    )
    bias, options = normal(rng, 48), {"padding": 1, "activation": "relu"}
    expected = (convolve(exact(x), exact(weight), exact(bias), padding=1) + exact(residual)).relu()
    x, residual = on_device(x, layout), on_device(residual, layout)
    with caplog.at_level(logging.DEBUG, "ruda"):
        assert_close(dnn.conv2d(x, weight, bias, residual=residual, **options), expected, float16)
        assert_close(dnn.prepare_conv(weight, bias, **options)(x, residual), expected, float16)
    assert sum(" of (2, 64, 9, 9): " in line and "mma " in line for line in caplog.messages) == 2


@pytest.mark.cuda
def test_float32_is_narrowed_only_when_allowed():
    a = rk.full((128, 256), 1 + 2**-13)
    assert np.all(dnn.linear(a, rk.ones((128, 256))).numpy() == 256 + 2**-5)
    narrowed = 256 if rk.get_runtime().limits.capability >= 80 else 256 + 2**-5
    assert np.all(dnn.linear(a, rk.ones((128, 256)), precision="tf32").numpy() == narrowed)


@pytest.mark.cuda
def test_a_kernel_that_fails_its_check_warns_and_is_passed_over(rng, runtime, monkeypatch, tmp_path, request):
    def swapped(self, target, deposit=tiles.Tile.deposit):
        self.sums[0].reverse()
        deposit(self, target)

    best = tensor.strategies(runtime, float16, "strict")[0]
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tensor, "strategies", lambda *_: [best])
    monkeypatch.setattr(tiles.TILES[best.tile_kind], "deposit", swapped)
    monkeypatch.setattr(gemm_tensor, "_traces", {})
    request.addfinalizer(plans.clear)
    launches = []
    for _ in ("tried", "read from the disk"):
        monkeypatch.setattr(_trust, "_faults", {})
        plans.clear()
        before = runtime.stats().launches
        with pytest.warns(RuntimeWarning, match=f"{best} .* failed its check .*relative error"):
            check_matmul(rng, None, float16, [(128, 256), (256, 128)], [FORMS["N"]] * 2)
        launches.append(runtime.stats().launches - before)
    assert launches[0] >= launches[1] + 2


@pytest.mark.simulator
def test_a_card_with_little_shared_memory_gives_its_largest_tile_eight_warps(rng, runtime, monkeypatch):
    small = twin(runtime, local_bytes=99 << 10)
    strategy = Strategy(ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.MMA)
    largest = tensor.recipes(small, strategy, float16)[0]
    assert (largest.rows, largest.columns, largest.threads) == (128, 128, 256)
    monkeypatch.setattr(tensor, "recipes", lambda *_: [largest])
    with rk.use(small):
        check_matmul(rng, strategy, float16, [(136, 200), (200, 136)], [FORMS["N"]] * 2)


@pytest.mark.cuda
def test_a_card_without_hoppers_instructions_takes_mma(rng, runtime, caplog):
    capability = min(runtime.limits.capability, 86)
    older = twin(runtime, capability=capability, local_bytes=min(runtime.limits.local_bytes, 99 << 10))
    with rk.use(older), caplog.at_level(logging.DEBUG, "ruda"):
        check_matmul(rng, None, float16, [(128, 256), (256, 128)], [FORMS["N"]] * 2)
    assert (": mma async strided" if capability >= 80 else ": cmma sync cyclic") in caplog.text


@pytest.mark.host
def test_wgmma_can_be_withheld(monkeypatch):
    def kinds(**options):
        return {each.tile_kind for each in tensor.strategies(Planner("gpu"), float16, "strict", **options)}

    monkeypatch.setenv("RUDA_WGMMA", "1")
    assert kinds() == set(TileKind)
    monkeypatch.setenv("RUDA_WGMMA", "0")
    assert (kinds(), kinds(unasked=False)) == ({CMMA, MMA}, set(TileKind))
    monkeypatch.setenv("RUDA_WGMMA", "off")
    with pytest.raises(OptionError, match="RUDA_WGMMA must be"):
        kinds()


def images(dtype=bfloat16, size=8, groups=1):
    return rk.empty((1, 16, size, size), dtype), rk.empty((16, 16 // groups, 3, 3), dtype)


@pytest.mark.host
@pytest.mark.parametrize(
    ("capability", "strategy", "operands", "options", "reason"),
    [
        (0, VALID[0], {}, {}, "need an NVIDIA GPU through CUDA"),
        (75, VALID[0], {}, {}, "for bfloat16 it needs compute capability 8.0 or later, and H100 has 7.5"),
        (75, VALID[3], {"dtype": float16}, {}, "8.0 or later"),
        (89, VALID[5], {}, {}, "9.0 or later"),
        (120, VALID[7], {}, {}, "capability 9.0, and"),
        (90, VALID[1], {"dtype": float32}, {}, 'only precision="tf32" allows'),
        (90, VALID[1], {"dtype": float64}, {}, "do not take float64"),
        (90, VALID[7], {"dtype": float32}, {"precision": "tf32"}, "do not take float32"),
        (90, VALID[1], {"groups": 2}, {"groups": 2}, "only groups=1"),
        (90, VALID[5], {"size": 30}, {"stride": 9}, "strides up to 8"),
        (90, VALID[5], {}, {"padding": 200}, "less than 128"),
        *((90, each, {}, {}, "tiles go with") for each in EVERY if each not in VALID),
    ],
)
def test_a_forced_strategy_gives_its_reason(capability, strategy, operands, options, reason):
    with rk.use(Planner("gpu", capability)):
        x, weight = images(**operands)
        grad = dnn.conv2d(x, weight, strategy="implicit_gemm", **options)
        for operator, last in ((dnn.conv2d, None), (dnn.conv2d_weight_backward, grad)):
            with pytest.raises(ConvSetupError, match=f'strategy "{strategy}" cannot take this problem: .*{reason}'):
                operator(x, weight, last, strategy=strategy, **options)


@pytest.mark.host
def test_an_operand_too_large_to_align_is_refused():
    with rk.use(Planner("gpu")), pytest.raises(ConvSetupError, match="aligned copy would take more memory"):
        dnn.conv2d(rk.empty((64, 1, 512, 512), float16), rk.empty((1, 1, 3, 3), float16), strategy=VALID[3])


@pytest.mark.opencl
def test_opencl_refuses_and_bad_strategies_are_named():
    a = rk.ones((8, 8), float16)
    with pytest.raises(UnsupportedError, match=r'matmul: strategy "mma tma" cannot .* through CUDA'):
        dnn.matmul(a, a, strategy=VALID[5])
    with pytest.raises(ConvSetupError, match="through CUDA"):
        dnn.prepare_conv(a[None], strategy=VALID[5])
    with pytest.raises(OptionError, match='linear: strategy must be "autotune", a Strategy or None'):
        dnn.linear(a, a, strategy="winograd")
    with pytest.raises(OptionError, match="tile_kind must be a member of TileKind"):
        Strategy(TMA, "mma")


@pytest.mark.cuda
def test_the_tuner_accepts_tf32_beside_float32(rng, runtime, monkeypatch, tmp_path, caplog):
    """They differ by more than two float32 kernels may."""
    strategies = tensor.strategies(runtime, float32, "tf32")[:1]
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tensor, "strategies", lambda *_: strategies)
    monkeypatch.setattr(tensor, "recipes", lambda *args, real=tensor.recipes: real(*args)[-1:])
    monkeypatch.setattr("ruda.dnn._matmul.plan.tilings", lambda *_: [])
    with caplog.at_level(logging.DEBUG, "ruda"):
        check_matmul(rng, "autotune", float32, [(64, 72), (72, 64)], [FORMS["N"]] * 2)
    assert "relative error" not in caplog.text
    assert all(any("tuned to" in line and str(each) in line for line in caplog.messages) for each in strategies)
