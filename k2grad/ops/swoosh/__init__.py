"""The swoosh activations of the Zipformer."""
