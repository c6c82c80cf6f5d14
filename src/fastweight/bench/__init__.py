"""Private. What `python -m fastweight bench` and `check` run."""
