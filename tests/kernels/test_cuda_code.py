"""The kernels that an H100 would be given, compiled with NVRTC and inspected. Nothing is run."""

import itertools
import re

import pytest

import ruda.kernels as rk
from benchmarks.conv import LAYERS, OTHER_LAYERS, resnet50_layers
from ruda import dnn
from ruda.core import bfloat16, float16, float32, float64, int64
from ruda.kernels._runtime.cuda.nvrtc import last_parameter_offset
from ruda.kernels.skeletons.gemm import tensor
from tests.support import nvrtc
from tests.support.runtimes import Planner

pytestmark = pytest.mark.nvrtc
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def image(batch, channels, *size, dtype=float32):
    return rk.empty((batch, *size, channels), dtype).permute(0, 3, 1, 2)


def matrix_products():
    for dtype in (float32, bfloat16):
        a = rk.empty((4096, 4096), dtype)
        for x, y in ((a, a), (a, a.permute(1, 0)), (a.permute(1, 0), a), (a[:1], a), (a[:512, :512], a[:512, :512])):
            dnn.matmul(x, y)


def resnet_layers():
    for batch in (1, 64):
        for layer in resnet50_layers()[1:]:
            weight, bias = image(layer.outputs, layer.inputs, layer.kernel, layer.kernel), rk.empty(layer.outputs)
            op = dnn.prepare_conv(weight, bias, stride=layer.stride, padding=layer.kernel // 2, activation="relu")
            op(image(batch, layer.inputs, *layer.size))


def awkward_products():
    """These cannot be read in vectors."""
    dnn.prepare_conv(image(64, 3, 7, 7), stride=2, padding=3)(image(64, 3, 224, 224))
    dnn.matmul(rk.empty((4001, 4001)), rk.empty((4001, 4001)))
    dnn.matmul(rk.empty((2048, 2048), float64), rk.empty((2048, 2048), float64))
    dnn.conv2d(rk.empty((64, 64, 56, 56)), rk.empty((128, 64, 3, 3)), padding=1, activation="gelu")


def convolution_passes():
    for layer in (*LAYERS[:4], *LAYERS[6:8], *OTHER_LAYERS[:2], *OTHER_LAYERS[-8:-5], OTHER_LAYERS[-1]):
        make = image if layer.channels_last else lambda *shape: rk.empty(shape)
        x = make(64, layer.inputs, *layer.size)
        weight = make(layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel)
        options = {"stride": layer.stride, "padding": layer.kernel // 2, "groups": layer.groups}
        grad = dnn.conv2d(x, weight, **options)
        dnn.conv2d_x_backward(x, weight, grad, **options)
        dnn.conv2d_weight_backward(x, weight, grad, **options)
        dnn.conv_bias_backward(grad)
    dnn.conv2d(image(64, 256, 28, 28), image(256, 256, 3, 3), strategy="winograd")


def other_operators():
    x = image(64, 64, 56, 56)
    dnn.softmax(dnn.adaptive_avg_pool2d(dnn.max_pool2d(x + 1, 3), 1), 1)
    dnn.softmax(rk.empty((4096, 4096), bfloat16))


def norms_and_losses():
    x, weight, labels = rk.empty((4096, 4096), bfloat16), rk.empty(4096), rk.empty(4096, int64)
    dnn.layer_norm_backward(x, weight, *dnn.layer_norm_with_stats(x, weight, weight))
    dnn.cross_entropy_backward(x, labels, x[0])
    pixels = image(64, 4096, 7, 7)
    dnn.batch_norm_backward(pixels, weight, *dnn.batch_norm_with_stats(pixels, weight, training=True), training=True)
    for images in (pixels, rk.empty((64, 4096, 8, 8), pixels.dtype)):
        dnn.batch_norm(images, weight, weight, running_mean=weight, running_var=weight)
    dnn.ctc_loss_backward(rk.empty((500, 4096, 32)), rk.empty((4096, 150), int64), labels, labels, weight)


def kernels_of(workload, schedule="gpu", capability=0):
    """Without tensor cores, unless a `capability` is given."""
    with rk.use(Planner(schedule, capability)) as planner:
        workload()
    assert planner.functions
    return planner.functions


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "workload",
    [matrix_products, resnet_layers, awkward_products, convolution_passes, other_operators, norms_and_losses],
)
def test_hot_kernels_keep_everything_in_registers(workload, architecture):
    for function in kernels_of(workload):
        log = nvrtc.compile_for(function, architecture).log
        assert NO_SPILLS in log, (function.name, log)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_two_blocks_of_a_large_product_fit_a_multiprocessor(architecture):
    for function in (f for f in kernels_of(matrix_products) if f.name == "gemm_gpu"):
        registers = int(re.search(r"Used (\d+) registers", nvrtc.compile_for(function, architecture).log)[1])
        assert 2 * function.group[0] * registers <= 2**16


def main_loop(ptx):
    """The instructions of the loop that has the most multiply-adds."""
    loops = [ptx[label.end() : ptx.rfind(f"{label[1]};")] for label in re.finditer(r"(\$L__\w+):", ptx)]
    return max(loops, key=lambda body: (body.count("fma."), -len(body)))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("workload", [matrix_products, resnet_layers])
def test_gemm_main_loops_load_16_bytes_at_a_time(workload, architecture):
    for function in (f for f in kernels_of(workload) if f.name == "gemm_gpu"):
        loop = main_loop(nvrtc.compile_for(function, architecture).ptx)
        loads = re.findall(r"ld\.(global|shared)[\w.]*?(?:\.v(\d))?\.[a-z](\d+)\s", loop)
        narrow = {space for space, lanes, bits in loads if int(lanes or 1) * int(bits) != 128}
        assert {space for space, *_ in loads} == {"global", "shared"}
        assert not narrow
        assert loop.count("bar.sync") + loop.count("barrier.sync") == 1


TILE_INSTRUCTIONS = {"cmma": ["wmma.load", "wmma.mma"], "mma": ["ldmatrix", "mma.sync"], "wgmma": ["wgmma.mma_async"]}
LOADER_INSTRUCTIONS = {
    "sync": ["ld.global.nc.v4"],
    "async": ["cp.async.cg"],
    "tma": ["cp.async.bulk.tensor", "mbarrier"],
}


@pytest.mark.parametrize(
    ("architecture", "strategy"),
    [
        (architecture, strategy)
        for architecture, capability in (("sm_75", 75), ("sm_80", 80), ("sm_90a", 90))
        for strategy in tensor.strategies(Planner("gpu", capability), float16, "strict", unasked=False)
    ],
    ids=str,
)
def test_tensor_core_kernels_hold_their_instructions_and_do_not_spill(architecture, strategy):
    capability = int(architecture[3:5])

    def workload():
        usable = [t for t in (float32, float16, bfloat16) if not tensor.device_refusal(runtime, strategy, t, "tf32")]
        options, dtypes = {"strategy": strategy, "precision": "tf32"}, itertools.cycle(usable)
        a = rk.empty((8192, 8192), next(dtypes))
        dnn.matmul(a, a, **options)
        for operator in (dnn.conv2d, dnn.conv2d_weight_backward):
            dtype = next(dtypes)
            x, weight = image(128, 256, 28, 28, dtype=dtype), image(256, 256, 3, 3, dtype=dtype)
            operator(x, weight, None if operator is dnn.conv2d else x, padding=1, **options)

    runtime, (tile, loader, *_) = Planner("gpu", capability), str(strategy).split()
    functions = [f for f in kernels_of(workload, capability=capability) if f.name == "gemm_tensor"]
    assert len(functions) == 3
    for output in (nvrtc.compile_for(function, architecture) for function in functions):
        assert NO_SPILLS in output.log
        assert "Performance Loss" not in output.log
        assert all(name in output.ptx for name in TILE_INSTRUCTIONS[tile] + LOADER_INSTRUCTIONS[loader])
        if loader == "tma":
            # Parameters start at byte 0x210 of their bank on this architecture.
            assert (last_parameter_offset(output.cubin) + 0x210) % 64 == 0
    assert (".im2col" in output.ptx) == (loader == "tma")


@pytest.mark.parametrize(("architecture", "dtype", "width"), [("sm_80", float16, 64), ("sm_90a", bfloat16, 128)])
def test_attention_on_tensor_cores_does_not_spill(architecture, dtype, width, monkeypatch):
    def workload():
        x = rk.empty((16, 16, 1024, width), dtype)
        dnn.attention_backward(x, x, x, x, *dnn.attention_with_stats(x, x, x))

    monkeypatch.setattr("ruda.dnn._attention.choice.is_trusted", lambda *_: True)
    functions = [f for f in kernels_of(workload, capability=int(architecture[3:5])) if f.name != "attention_preprocess"]
    assert len(functions) == 3
    for output in (nvrtc.compile_for(function, architecture) for function in functions):
        assert NO_SPILLS in output.log
        assert all(name in output.ptx for name in ("mma.sync", "ldmatrix", "cp.async.cg"))


def test_the_cpu_schedule_also_compiles():
    def workload():
        other_operators()
        x, weight = image(1, 8, 9, 9), image(8, 8, 3, 3)
        for strategy in ("implicit_gemm", "direct", "winograd", "col2im"):
            dnn.conv2d_x_backward(x, weight, x, padding=1, strategy=strategy)
        dnn.conv2d_weight_backward(x, weight, x, padding=1, strategy="direct")
        for groups in (2, 8):
            planes, filters = rk.empty((1, groups, 9, 9)), rk.empty((groups, 1, 3, 3))
            dnn.conv2d_weight_backward(planes, filters, dnn.conv2d(planes, filters, groups=groups), groups=groups)
        for b in (rk.empty((64, 64)), rk.empty((64, 64)).permute(1, 0)):
            dnn.matmul(b[:1], b)

    functions = kernels_of(workload, "cpu")
    names = "map fold_across window rows gemm gemm_dots gemm_rows winograd winograd_source"
    names += " direct direct_weights planar planar_weights depthwise_planar depthwise_planar_weights"
    assert {f.name for f in functions} == {"col2im", "mend_transposed", *(f"{name}_cpu" for name in names.split())}
    for function in functions:
        nvrtc.compile_everywhere(function)
