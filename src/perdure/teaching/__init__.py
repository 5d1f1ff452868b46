"""What `ContinualClassifier` and `Model` share: named classes, lessons, and the model file."""
