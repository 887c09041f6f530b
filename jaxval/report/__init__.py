"""Shows results. Nothing here judges an output or calls a kernel.

A `Summary` counts results as they stream past, and sorts the failures into `groups`. An `Overview`
adds a saved case for each group, and is written as `text`, `html` and `junit`. A `Report` is an
overview that also keeps every result, and an `Audit` is a report on the steps of a model.
"""
