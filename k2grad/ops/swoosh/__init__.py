"""The swoosh activations: log(1 + exp(x - shift)) - 0.08 x - offset.

See Yao et al., 2024, "Zipformer: A faster and better encoder for automatic speech recognition".
"""
