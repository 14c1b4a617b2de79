"""Accuracy over episodes. The only place outside training that holds query labels."""
