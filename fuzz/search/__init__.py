"""Where a campaign's cases come from: the space of them, their features, and the choice of the next."""
