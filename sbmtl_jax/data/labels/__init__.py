"""From class folders and label files to labelled sets."""
