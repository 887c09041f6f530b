"""`jaxval probe`"""

from jaxval.cli import options


def probe(device: options.Device = None) -> None:
    """Measure what this device does: TF32, subnormals, fused multiply-add and more."""
    from jaxval.probes import measurements, probed_device
    from jaxval.targets.device import describe_environment

    found = probed_device(device)
    environment = describe_environment(found)
    flags = [f"{name}={value}" for name, value in environment["flags"].items()]
    print(f"{found.name} ({found.platform}), jax {environment['versions']['jax']}", *flags, "\n")
    for topic, answer in measurements(found):
        print(f"{topic:31} {answer}", flush=True)
