"""The folder that `k2grad run` puts on PYTHONPATH, for its sitecustomize."""
