"""At run time: which modules are regions, checking guards, choosing a trace, and warm starts."""
