"""conv3d beside PyTorch: judged results a second, and the float64 reference on its own."""

import time

import numpy as np
import torch

from benchmarks.timing import side_by_side
from benchmarks.tolerances import allclose_limits
from jaxval import catalog, reference
from jaxval.cases.generate import make_call
from jaxval.core.dtypes import FLOATS
from jaxval.runner.run import IsolatedRun
from jaxval.runner.settings import Settings
from jaxval.targets.device import find_device
from jaxval.targets.direct import to_device


def torch_conv3d(x, w, bias=None, *, stride, padding, dilation, layout, **unused):
    if layout == "NDHWC":
        x, w = x.permute(0, 4, 1, 2, 3), w.permute(4, 3, 0, 1, 2)
    x = torch.nn.functional.pad(x, [side for pair in padding[::-1] for side in pair])
    return torch.nn.functional.conv3d(x, w, bias, stride, 0, dilation)


def torch_results(cases):
    """PyTorch eager on the best device, judged by allclose against itself in float64 on the CPU."""
    device, close = find_device(None, "torch"), 0
    for case in cases:
        call = make_call(catalog.lookup("conv3d"), case)
        inputs = [to_device(x, device) for x in call.inputs]
        actual = torch_conv3d(*inputs, **call.attrs).cpu().double()
        expected = torch_conv3d(*(x.cpu().double() for x in inputs), **call.attrs)
        close += torch.allclose(actual, expected, equal_nan=True, **allclose_limits(call.dtype))
    return close


def results_a_second():
    """Each side runs the float cases of `full` twice, and is timed on the second."""
    settings = Settings(ops=("conv3d",), dtypes=FLOATS, pins={"activation": None}, suite="full")
    rates = []
    with IsolatedRun(settings) as run:
        for judge_all in (lambda: list(run.results()), lambda: torch_results(run.plan.cases())):
            judge_all()
            started = time.perf_counter()
            judge_all()
            rates.append(run.plan.size / (time.perf_counter() - started))
    ours, theirs = rates
    print(f"results a second: jaxval {ours:.0f}, PyTorch {theirs:.0f}, {ours / theirs:.2f}x")


def reference_speed():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 8, 28, 28, 32)), rng.standard_normal((3, 3, 3, 32, 32))
    images = torch.from_numpy(x).permute(0, 4, 1, 2, 3).contiguous()
    filters = torch.from_numpy(w).permute(4, 3, 0, 1, 2).contiguous()
    for side in (0, 1):
        ours, theirs = side_by_side(
            lambda side=side: reference.conv3d(x, w, padding=((side, side),) * 3),
            lambda side=side: torch.nn.functional.conv3d(images, filters, padding=side),
            seconds=2,
        )
        times = f"{ours * 1e3:.1f} ms, PyTorch {theirs * 1e3:.1f} ms"
        print(f"reference, padding {side}: {times}, {theirs / ours:.2f}x")


if __name__ == "__main__":
    results_a_second()
    reference_speed()
