"""Tables, figures and one page, made from a result folder alone."""
