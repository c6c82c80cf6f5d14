"""Private. Argument checks, device facts, back-end choice and launching."""
