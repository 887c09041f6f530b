"""`check_function` and `audit`: kernels and models that are in no catalogue."""
