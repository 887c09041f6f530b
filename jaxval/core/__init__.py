"""Plain values shared by every layer. No tensor arithmetic and no JAX."""
