"""All that lies between the projections of a Gated DeltaNet or KDA layer."""
