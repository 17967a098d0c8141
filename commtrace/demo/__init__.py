"""The job that `commtrace demo` copies out and traces."""
