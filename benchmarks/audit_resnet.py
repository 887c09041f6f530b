"""Audits ResNet-18 at the default precision and at the highest.

The weights are the `model.safetensors` of timm/resnet18.a1_in1k on Hugging Face.
"""

import argparse
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.numpy import load_file

import jaxval


def convolved(weights, x, conv, norm, stride=1):
    w = weights[f"{conv}.weight"]
    x = lax.conv_general_dilated(x, w, (stride, stride), [(w.shape[-1] // 2,) * 2] * 2)
    mean, variance, gain, bias = (
        weights[f"{norm}.{name}"][:, None, None]
        for name in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * lax.rsqrt(variance + 1e-5) * gain + bias


def residual_block(weights, x, name, stride):
    y = jax.nn.relu(convolved(weights, x, f"{name}.conv1", f"{name}.bn1", stride))
    y = convolved(weights, y, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = convolved(weights, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return jax.nn.relu(x + y)


def resnet18(weights, x):
    x = jax.nn.relu(convolved(weights, x, "conv1", "bn1", 2))
    padding = ((0, 0), (0, 0), (1, 1), (1, 1))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for layer in range(1, 5):
        x = residual_block(weights, x, f"layer{layer}.0", 2 if layer > 1 else 1)
        x = residual_block(weights, x, f"layer{layer}.1", 1)
    return jax.nn.softmax(x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"])


def picture(size):
    """Noise with the falling spectrum of a photograph, normalized as the model expects."""
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal((1, 3, size, size)))
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    image = np.fft.irfft2(noise / (frequency + 1 / size), (size, size))
    return ((image - image.mean()) / image.std()).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="the path of model.safetensors")
    parser.add_argument("--size", type=int, default=224, help="the side of the image")
    options = parser.parse_args()
    weights = {name: x.astype(np.float32) for name, x in load_file(options.weights).items()}
    print(jax.devices()[0].device_kind)
    for precision in (None, "highest"):
        started = time.perf_counter()
        with jax.default_matmul_precision(precision):
            audit = jaxval.audit(resnet18, weights, picture(options.size))
        seconds = time.perf_counter() - started
        print(f"\n{precision or 'default'} precision, {seconds:.0f} s: {audit!r}")
        for failure in audit.failures:
            print(f"  {failure.id} at {failure.source}: {failure.share:.1f}x its bound")
        causes = Counter((failure.primitive, failure.cause) for failure in audit.failures)
        for (name, cause), count in causes.items():
            print(f"  {count} of {audit.judged[name]} {name}: {cause or 'no known cause'}")


if __name__ == "__main__":
    main()
