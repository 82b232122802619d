"""Cost models, and the features of a schedule that they read."""
