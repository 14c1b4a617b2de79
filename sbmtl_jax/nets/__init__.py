"""Networks and their weights. Nothing here knows of episodes."""
