"""Plans a run, executes it here or in worker processes, and keeps its results."""
