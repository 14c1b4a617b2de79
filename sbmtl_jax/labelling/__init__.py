"""From a folder with no labels to a sorted one: what to label next, and the page to do it in."""
