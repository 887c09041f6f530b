"""Production GPU kernels, each with a plain spec and two faults planted around it.

The specs compute in float32 and cast once, at the end, whatever the kernel rounds on the way.
Running the list takes Triton, liger-kernel 0.8.7 and fla-core 0.6.2. Importing it does not.
"""

from benchmarks.production import attention, exponential, liger, sums

KERNELS = [*sums.KERNELS, *exponential.KERNELS, *liger.KERNELS, *attention.KERNELS]
