"""A tuning run: budgets, transfer, recording and confirmation around the task scheduler."""
