"""The protos that choose a sampler, and functions that build them."""
