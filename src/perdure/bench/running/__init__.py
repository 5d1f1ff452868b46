"""Experiments and studies, and the jobs that train their seeds."""
