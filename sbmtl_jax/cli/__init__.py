"""The sbmtl command."""
