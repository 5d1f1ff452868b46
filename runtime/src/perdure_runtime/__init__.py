"""Predicts with a bundle that perdure exported, without PyTorch."""
