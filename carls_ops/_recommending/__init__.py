"""A recommender, from a frame of events to a version that a server answers from."""
