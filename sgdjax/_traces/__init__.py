"""Reads, hashes and rewrites traces: the operations that JAX records when it calls a function."""
