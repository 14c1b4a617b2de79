"""Self-contained HTML pages, and tables and figures across runs."""
