"""GLA, RWKV-6 and Gated Slot Attention on Hopper, at one speed for any gate."""
