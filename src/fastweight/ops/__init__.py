"""Private. Public functions: they check arguments, fill defaults and call an engine."""
