"""A ready Flower app. Its bundle holds no code: it names these modules, as installed at each party."""
