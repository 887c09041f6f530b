"""Model-labelled sets of faulty kernels, each written without sight of the case generator."""
