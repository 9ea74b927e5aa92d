"""Raw click logs, and how their rows become model inputs for training and scoring alike."""
