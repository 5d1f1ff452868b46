"""The two papers: their tables and figures as presets, their figures, and their claims."""
