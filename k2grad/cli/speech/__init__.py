"""What `k2grad decode` and `k2grad align` share: audio, models, manifests and files."""
