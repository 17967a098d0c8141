"""What the tracer needs of torch's private API, and the patches that it applies."""
