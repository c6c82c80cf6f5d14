"""The gated delta rule a token at a time: decoding, state pools and draft trees."""
