"""Learning from a language model, which is paid for each row. It needs the extra `teacher`."""
