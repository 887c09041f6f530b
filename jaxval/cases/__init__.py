"""Which cases there are, and the inputs that each stands for."""
