"""Results as people read them: summaries, likely causes, the terminal and files."""
