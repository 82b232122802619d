"""Knob templates: the user writes the schedule and leaves some of its choices to the tuner."""
