"""The shipped models: a probe on many views, under a GNN for any number of classes."""
