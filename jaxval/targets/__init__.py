"""How a kernel is called, and on what."""
