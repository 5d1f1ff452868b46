"""What reads a model's state and changes nothing: answers, evaluations and explanations."""
