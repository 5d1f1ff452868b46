"""The model file, its journal, its kept versions, and every old format."""
