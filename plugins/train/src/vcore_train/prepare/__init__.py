"""`vcore prepare`: from clips and captions to a training set."""
