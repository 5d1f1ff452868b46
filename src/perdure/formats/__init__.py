"""The stored formats, as versioned schemas with their migrations."""
