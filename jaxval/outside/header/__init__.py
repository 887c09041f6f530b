"""Cases as one C header, with which a device that has no Python tests its own kernel.

`selection` picks the cases that fit. For each, `ranges` lists the values that `judge` allows and
`rescaling` the integers that a fixed-point kernel needs. `packing` lays these out as the structs of
`checker.h`, in the `constants` of C.
"""
