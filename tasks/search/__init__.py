"""Design spaces, the strategies that search them, and the schedulers that share trials among tasks."""
