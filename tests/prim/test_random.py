import numpy as np
import pytest
import torch

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.core.dtypes import uint32
from ruda.core.metadata import dense
from ruda.kernels import operator
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.random import centred_uniform, emit_random, philox, raw_words
from tests.support.arrays import assert_same
from tests.support.references import philox_words

# Counter, key and result, from the known-answer tests of Random123.
PUBLISHED = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.host
def test_philox_gives_its_published_vectors():
    counters, keys, expected = (np.array(column, np.uint32).T.copy() for column in zip(*PUBLISHED, strict=True))
    results = prim.elementwise(lambda *given: tuple(philox(given[:4], given[4:])))(*counters, *keys)
    np.testing.assert_array_equal([result.numpy() for result in results], expected)
    assert philox_words(0, 0, 4).tolist() == PUBLISHED[0][2]


@pytest.mark.parametrize(("seed", "offset", "count"), [(0, 0, 131), (2**64 - 5, 2**34 - 27, 90), (7, 3, 1), (7, 1, 0)])
def test_uniform_numbers_are_the_top_bits_of_the_stream(seed, offset, count):
    expected = (philox_words(seed, offset, count) >> 8) / 2**24
    assert_same(prim.random_uniform(count, seed=seed, offset=offset), expected.astype(float32))


@pytest.mark.host
@pytest.mark.parametrize(("dtype", "bits"), [(float16, 11), (bfloat16, 8), (float64, 53)], ids=str)
def test_other_types_take_as_many_bits_as_they_hold(dtype, bits):
    stream = philox_words(3, 0, 400)
    expected = stream >> 32 - bits if bits < 32 else (stream[::2] >> 5 << 26) + (stream[1::2] >> 6)
    assert_same(
        prim.random_uniform((9, 11), dtype, seed=3, offset=5), (expected[5:104] / 2**bits).astype(dtype).reshape(9, 11)
    )


@pytest.mark.parametrize("dtype", [float32, pytest.param(float64, marks=pytest.mark.host)], ids=str)
def test_normal_numbers_are_box_and_mullers(dtype):
    u, turns = prim.random_uniform((100, 2), dtype, seed=1).numpy().astype(float64).T
    expected = (np.sqrt(-2 * np.log(1 - u)) * np.exp(2j * np.pi * turns)).view(float64)
    got = prim.random_normal(197, dtype, seed=1, offset=3).numpy()
    np.testing.assert_allclose(got, expected[3:], rtol=0, atol=20 * np.finfo(dtype).eps)


def test_a_normal_number_may_lie_beyond_what_24_bits_reach():
    first, second = philox_words(11, 3432364, 2).tolist()
    beyond = 1 - ((first >> 8 << 16) + ((first & 0xFF) << 8) + (second & 0xFF)) / 2**40
    radius = np.hypot(*prim.random_normal(2, seed=11, offset=3432364).numpy())
    assert radius == pytest.approx(np.sqrt(-2 * np.log(beyond)), rel=1e-6)
    assert radius > 6


@operator
def sample(plan: Builder, distribution, layout, seed: Scalar, offset: Scalar) -> Ref:
    out = plan.empty(layout)
    emit_random(plan, distribution, out, seed, offset)
    return out


def test_centred_numbers_are_the_signed_words_with_a_fraction():
    words = philox_words(5, 0, 40).astype(uint32)
    assert_same(sample(raw_words, dense((40,), uint32), 5, 0), words)
    spare = np.roll(words.reshape(-1, 4), -1, 1).ravel() & 0xFFFF
    expected = (words.view(np.int32) + (spare + 0.5) / 2**16) / 2**32
    got = sample(centred_uniform, dense((40,), float32), 5, 0).numpy()
    np.testing.assert_allclose(got, expected, rtol=2.0**-23)


@pytest.mark.large
def test_the_distributions_pass_kolmogorovs_test():
    count = 2**18
    normal = torch.special.ndtr(torch.from_numpy(prim.random_normal(count, seed=11).numpy())).numpy()
    for uniform in (prim.random_uniform(count, seed=12).numpy(), normal):
        assert abs(np.sort(uniform) - np.arange(count) / count).max() < 1.63 / count**0.5


@pytest.mark.host
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": -1}, OptionError, "seed must be an integer from 0"),
        ({"offset": 1.0}, OptionError, "offset must be an integer from 0"),
        ({"dtype": int}, DTypeError, "dtype must be one of"),
        ({"shape": -1}, ShapeError, "shape .* has a negative size"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=f"random_normal: {message}"):
        prim.random_normal(**{"shape": 2, "seed": 0, **options})


@pytest.mark.host
def test_a_result_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"[\d,]+ MiB.*largest buffer"):
        prim.random_uniform(2**50, seed=1)
