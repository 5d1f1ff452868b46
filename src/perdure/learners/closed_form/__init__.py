"""Closed-form learners: sums over examples, and weights solved from those."""
