"""The HTTP API, the workers that advance its runs, schedules and the web console."""
