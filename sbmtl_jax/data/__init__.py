"""Images, labels and episodes."""
