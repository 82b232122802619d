"""The rules that make the space of schedules for a GPU."""
