"""Traces a whole process for `commtrace run` and `commtrace exec`. Importing this does not import torch."""
